//go:build linux

package firstboot

import (
	"context"
	"iter"
	"net/url"
	"slices"
	"time"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/discovery/election"
	"github.com/prole-image/prole-image/internal/config"
	"github.com/prole-image/prole-image/internal/reason"
)

// seatPatience bounds the wait for better candidates, which may be stuck.
const seatPatience = 10 * time.Minute

// machine is this machine, as an election sees it.
func (n *node) machine() election.Machine {
	return election.Machine{
		// The MAC tells apart two boards to which a vendor gave one serial number.
		ID: n.name + "@" + n.link.MAC.String(), Role: n.role(), ClusterID: n.clusterID(),
		MayFound: n.image.Role.MayFound() && n.role().MayServe() && n.clusterID() == "",
		Ready:    n.guarded && n.checkAddress() == nil, Wired: !n.link.Wireless, Static: n.link.Static,
	}
}

// peers is one round of looking for the machines of this cluster key.
func (n *node) peers(ctx context.Context, serversOnly bool) iter.Seq[discovery.Peer] {
	known := slices.Clone(n.manifest.Peers)
	if n.member != nil {
		if u, err := url.Parse(n.member.URL); err == nil && u.Hostname() != "" {
			known = append(known, u.Hostname())
		}
	}
	return discovery.Search{Credential: n.credential(), Interfaces: n.interfaces(), Known: known, ServersOnly: serversOnly}.Peers(ctx)
}

// findServer returns the first proven server of this machine's cluster that can enrol.
func (n *node) findServer(ctx context.Context) (discovery.Peer, error) {
	var heard []discovery.Peer
	for p := range n.peers(ctx, true) {
		if p.Serves(n.clusterID()) {
			return p, nil
		}
		heard = append(heard, p)
	}
	return discovery.Peer{}, n.whyNoServer(heard)
}

func (n *node) whyNoServer(heard []discovery.Peer) error {
	var why error = &reason.Blocked{Code: reason.NoServer}
	for _, p := range heard {
		switch id := n.clusterID(); {
		case !p.Holder.IsServer():
		case id == "" || p.Holder.ClusterID == id:
			return &reason.Blocked{Code: reason.ServerStarting}
		default:
			why = reason.OtherCluster.Errorf("This node is of cluster %.12s.", id)
		}
	}
	return why
}

// discover chooses the server to enrol with, or decides to found the cluster.
func (n *node) discover(ctx context.Context) error {
	if err := n.checkAddress(); err != nil {
		return err
	}
	if n.member != nil {
		return nil // a member starts k3s without waiting for anyone
	}
	self := n.machine()
	if !self.MayFound {
		p, err := n.findServer(ctx)
		n.chosen = &p
		return err
	}

	n.chosen = nil
	n.publish() // others must see this candidate before it can count on their silence
	var heard []discovery.Peer
	for p := range n.peers(ctx, false) {
		n.election.Hear(p.Hello.Machine, n.Now())
		heard = append(heard, p)
		if p.Serves("") {
			// With seats free, the round is finished, to learn who else wants one.
			if n.chosen = &p; p.Hello.FreeSeats == 0 {
				break
			}
		}
	}
	if n.chosen != nil {
		return n.awaitTurn(self)
	}
	switch d := n.election.Decide(self, n.manifest.Servers, n.Now()); d.Verdict {
	case election.Found:
		return nil
	case election.Vetoed:
		if err := n.whyNoServer(heard); !reason.Is(err, reason.NoServer) {
			return err
		}
		return reason.NoServer.Errorf("A member of cluster %.12s has been heard, so this node founds no other.", d.Because.ClusterID)
	case election.Defer:
		return reason.Electing.Errorf("%s goes first.", d.Because.ID)
	case election.TooFew:
		return reason.TooFewServers.Errorf("%d of the %d that are needed are ready.", d.Have, d.Need)
	}
	return &reason.Blocked{Code: reason.Electing}
}

// awaitTurn leaves the free seats to the machines that suit them better.
func (n *node) awaitTurn(self election.Machine) error {
	if n.seatSince.IsZero() {
		n.seatSince = n.Now()
	}
	free := n.chosen.Hello.FreeSeats
	if self.Role == config.RoleAuto && n.manifest.Join == config.JoinOpen && free > 0 &&
		n.election.Ahead(self, n.Now()) >= free && n.Now().Sub(n.seatSince) < seatPatience {
		return reason.ServerStarting.Errorf("Other machines take the free seats first.")
	}
	return nil
}
