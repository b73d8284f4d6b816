//go:build linux

package uplink

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/netip"
	"net/url"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Peers looks for other machines. It is a copy of what the node knew when it was made, so a job can use it.
type Peers struct {
	protocol.Search
	// Heard, if set, is told of every machine that Servers yields.
	Heard func(protocol.Peer)

	clusterID, keyID string
	restoreNumber    int64
}

// Peers tries, beside mDNS, the config's peers, the servers that the node last knew, and the tailnet.
func (u *Uplink) Peers() Peers {
	member, known := u.state.Member(), slices.Clone(u.state.Manifest.Peers)
	if server, err := url.Parse(member.URL); err == nil && server.Hostname() != "" {
		known = append(known, server.Hostname())
	}
	for _, addr := range slices.Concat(member.Servers, u.Tailnet.peers) {
		known = append(known, addr.String())
	}
	return Peers{
		Search: protocol.Search{
			Network: u.host.Peers, Credential: u.state.Credential(),
			Interfaces: u.host.Network.Interfaces(u.Config().Ignore), Known: known,
		},
		clusterID: u.machine.ClusterID(), keyID: u.state.KeyID(),
		restoreNumber: max(member.Restored.Number(), u.restores[u.machine.ClusterID()]),
	}
}

// HearRestore keeps a server that leaves for a restore from enrolling with one that has not heard of it yet.
func (u *Uplink) HearRestore(number int64) {
	u.restores = map[string]int64{u.machine.ClusterID(): number}
}

// Servers yields the machines that claim to be servers.
func (p Peers) Servers(ctx context.Context) iter.Seq[protocol.Peer] {
	p.ServersOnly = true
	return func(yield func(protocol.Peer) bool) {
		for peer := range p.Peers(ctx) {
			if p.Heard != nil {
				p.Heard(peer)
			}
			if !yield(peer) {
				return
			}
		}
	}
}

// CanServe reports whether peer is another machine, and one that this one may enrol or check in with now.
func (p Peers) CanServe(peer protocol.Peer) bool {
	self := p.Credential
	if self.Kind != trust.KindNode {
		replaced := peer.Holder.ClusterID == p.clusterID && peer.Hello.Restored.Number() < p.restoreNumber
		return peer.Serves(p.clusterID) && !replaced
	}
	return peer.Serves("") && peer.Holder.ClusterID == self.ClusterID && peer.Holder.KeyID != self.KeyID &&
		peer.Hello.Restored.Number() >= p.restoreNumber
}

func (p Peers) FindServer(ctx context.Context) (protocol.Peer, error) {
	var heard []protocol.Peer
	for peer := range p.Servers(ctx) {
		if p.CanServe(peer) {
			return peer, nil
		}
		heard = append(heard, peer)
	}
	return protocol.Peer{}, p.WhyNoServer(heard)
}

// WhyNoServer is the reason to report when none of heard can serve.
func (p Peers) WhyNoServer(heard []protocol.Peer) error {
	var why error = &reason.Blocked{Code: reason.NoServer}
	for _, peer := range heard {
		switch id := p.clusterID; {
		case !peer.Holder.IsServer(), peer.Holder.KeyID == p.keyID:
		case id == "" || peer.Holder.ClusterID == id || peer.Holder.Succeeds(id):
			return &reason.Blocked{Code: reason.ServerStarting}
		default:
			why = reason.OtherCluster.Errorf("This node is of cluster %.12s.", id)
		}
	}
	return why
}

// Fetch has save read a download from the first server that can serve, and then from the next until one is whole.
func Fetch[Request any](ctx context.Context, p Peers, call protocol.Stream[Request], request Request,
	save func(io.Reader) error,
) error {
	// Enough for a k3s binary over slow Wi-Fi.
	const timeout = 15 * time.Minute
	failed := errors.New("no other server answers")
	for server := range p.Servers(ctx) {
		if !p.CanServe(server) {
			continue
		}
		ctx, cancel := context.WithTimeout(ctx, timeout)
		content, err := call.Open(ctx, p.Credential, server, request)
		if err == nil {
			err = errors.Join(save(content), content.Close())
		}
		cancel()
		if err == nil {
			return nil
		}
		failed = fmt.Errorf("from %s: %w", server.Holder.Name, err)
	}
	return failed
}

// ServerAt names the server of self's cluster that answers at an address, whatever its state, or else is "".
func ServerAt(ctx context.Context, via protocol.Network, self *trust.Credential, at netip.Addr) string {
	p, err := protocol.Greet(ctx, via, self, netip.AddrPortFrom(at, protocol.Port))
	if err != nil || !p.Holder.IsServer() || p.Holder.ClusterID != self.ClusterID {
		return ""
	}
	return p.Holder.Name
}
