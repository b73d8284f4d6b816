//go:build linux

package firstboot

import (
	"context"
	"fmt"
	"iter"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// machine is this machine, as an election sees it.
func (n *node) machine() election.Machine {
	if n.adopting() {
		// It is in a cluster that has no ID yet, and vetoes a founding as any member does.
		return election.Machine{ID: n.name + "@" + n.link.MAC.String(), Role: n.role(), ClusterID: "unadopted"}
	}
	return election.Machine{
		// The MAC tells apart two boards to which a vendor gave one serial number.
		ID: n.name + "@" + n.link.MAC.String(), Role: n.role(), ClusterID: n.clusterID(),
		MayInit: n.image.Role.MayInit() && n.role().MayServe() && n.clusterID() == "",
		Ready:   n.guarded && n.checkAddress() == nil, Wired: !n.link.Wireless, Static: n.link.Static,
	}
}

// search is one round of looking for the machines of this cluster key.
func (n *node) search(serversOnly bool) protocol.Search {
	known, remembered := slices.Clone(n.manifest.Peers), n.formerServers
	if n.member != nil {
		remembered = n.member.Servers
		if u, err := url.Parse(n.member.URL); err == nil && u.Hostname() != "" {
			known = append(known, u.Hostname())
		}
	}
	if n.adopting() {
		if u, err := url.Parse(n.manifest.Adopted().URL); err == nil && u.Hostname() != "" {
			known = append(known, u.Hostname())
		}
	}
	for _, addr := range slices.Concat(remembered, n.tailnet.peers) {
		known = append(known, addr.String())
	}
	return protocol.Search{Network: n.Peers, Credential: n.credential(), Interfaces: n.interfaces(), Known: known, ServersOnly: serversOnly}
}

// servers yields the machines that claim to be servers. A member takes note of one whose cluster replaces its own.
func (n *node) servers(ctx context.Context) iter.Seq[protocol.Peer] {
	return func(yield func(protocol.Peer) bool) {
		for p := range n.search(true).Peers(ctx) {
			if n.cred != nil && p.Holder.IsServer() && p.Holder.Succeeds(n.cred.ClusterID) {
				n.contact.dismissed = fmt.Sprintf("the operator has founded %.12s in its place", p.Holder.ClusterID)
			}
			if n.superseded(p) {
				n.contact.dismissed = "the operator has restored the cluster on " + p.Holder.Name
			}
			if !yield(p) {
				return
			}
		}
	}
}

// canServe reports whether p is another machine, and one that this one may enrol or check in with now.
func (n *node) canServe(p protocol.Peer) bool {
	if n.cred == nil {
		return p.Serves(n.clusterID())
	}
	return p.Serves("") && p.Holder.ClusterID == n.cred.ClusterID && p.Holder.KeyID != n.cred.KeyID &&
		p.Hello.Restored.Number() >= n.member.Restored.Number()
}

// findServer returns the first that can.
func (n *node) findServer(ctx context.Context) (protocol.Peer, error) {
	var heard []protocol.Peer
	for p := range n.servers(ctx) {
		if n.canServe(p) {
			return p, nil
		}
		heard = append(heard, p)
	}
	return protocol.Peer{}, n.whyNoServer(heard)
}

func (n *node) whyNoServer(heard []protocol.Peer) error {
	var why error = &reason.Blocked{Code: reason.NoServer}
	for _, p := range heard {
		switch id := n.clusterID(); {
		case !p.Holder.IsServer(), p.Holder.KeyID == n.keyID:
		case id == "" || p.Holder.ClusterID == id || p.Holder.Succeeds(id):
			return &reason.Blocked{Code: reason.ServerStarting}
		default:
			why = reason.OtherCluster.Errorf("This node is of cluster %.12s.", id)
		}
	}
	return why
}

// listenOn is how long a machine that any cluster would do for listens for a second one. It covers four queries.
const listenOn = 1500 * time.Millisecond

// checkOneCluster keeps a new machine from choosing between clusters, or from joining one that has been given up.
func (n *node) checkOneCluster(heard []protocol.Peer) error {
	ids := n.election.Clusters(protocol.Clusters(heard), n.Now())
	switch {
	case len(ids) > 1:
		short := make([]string, len(ids))
		for i, id := range ids {
			short[i] = id[:12]
		}
		return reason.TwoClusters.Errorf("This machine hears %s, and joins neither.", strings.Join(short, " and "))
	case n.chosen != nil && !slices.Contains(ids, n.chosen.Holder.ClusterID):
		return &reason.Blocked{Code: reason.ServerStarting}
	}
	return nil
}

// discover chooses the server to enrol with, or decides to found the cluster.
func (n *node) discover(ctx context.Context) error {
	if err := n.checkAddress(); err != nil {
		return err
	}
	if n.member != nil {
		if err := n.keepInTouch(ctx); err != nil || n.member != nil {
			return err
		}
	}
	self := n.machine()
	unbound := self.ClusterID == ""
	if !unbound && self.Role != config.RoleAuto {
		p, err := n.findServer(ctx)
		n.chosen = &p
		return err
	}

	n.chosen = nil
	n.publish() // others must see this candidate before it can count on their silence
	var heard []protocol.Peer
	var doubt atomic.Bool
	search := n.search(false)
	search.Silent = func() { doubt.Store(true) }
	round, endRound := context.WithCancel(ctx)
	defer endRound()
	for p := range search.Peers(round) {
		n.election.Hear(p.Hello.Machine, n.Now())
		heard = append(heard, p)
		if n.canServe(p) {
			// With seats free, the round is finished, to learn who else wants one.
			n.chosen = &p
			if p.Hello.FreeSlots == 0 || self.Role != config.RoleAuto && !self.MayInit {
				if !unbound {
					break
				}
				time.AfterFunc(listenOn, endRound)
			}
		}
	}
	if unbound {
		if err := n.checkOneCluster(heard); err != nil {
			return err
		}
	}
	switch {
	case n.chosen != nil && n.manifest.Join == config.JoinOpen && n.election.Yields(self, n.chosen.Hello.FreeSlots, n.Now()):
		return reason.ServerStarting.Errorf("Other machines take the free seats first.")
	case n.chosen != nil:
		return nil
	case !self.MayInit:
		return n.whyNoServer(heard)
	case doubt.Load():
		n.election.Doubt()
	}
	switch d := n.election.Decide(self, n.manifest.Servers, n.Now()); d.Verdict {
	case election.Init:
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
