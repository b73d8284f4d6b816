package operator

import (
	"cmp"
	"slices"

	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/tailnet"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// findings are the outcome of one search.
type findings struct {
	// peers has each machine once, by name, and routes has it once for each address at which it has answered.
	peers, routes []protocol.Peer
	rosters       rosters
}

type roster struct {
	members []protocol.Member
	// fresh is false for one that is remembered from an earlier search.
	fresh bool
}

// rosters are keyed by cluster ID.
type rosters map[string]roster

// sameMachine goes by the certificate too, so that no machine can hide another by repeating its greeting.
func sameMachine(a, b protocol.Peer) bool {
	return a.Holder.KeyID == b.Holder.KeyID && a.Hello.ID == b.Hello.ID
}

func onTailnet(p protocol.Peer) bool { return tailnet.Ranges[0].Contains(p.Addr.Addr()) }

// add prefers IPv4, and on a tailnet the address there, since only that is in the API's certificate.
func (f *findings) add(p protocol.Peer, hasTailnet bool) {
	f.routes = append(f.routes, p)
	switch i := slices.IndexFunc(f.peers, func(old protocol.Peer) bool { return sameMachine(old, p) }); {
	case i < 0:
		f.peers = append(f.peers, p)
	case !f.peers[i].Addr.Addr().Is4() || hasTailnet && onTailnet(p):
		f.peers[i] = p
	}
	slices.SortFunc(f.peers, func(a, b protocol.Peer) int {
		return cmp.Or(cmp.Compare(a.Hello.Name, b.Hello.Name), a.Addr.Compare(b.Addr))
	})
}

// called returns the machines that have a name or an address.
func (f findings) called(name string) (matches []protocol.Peer) {
	for _, p := range f.peers {
		at := func(route protocol.Peer) bool { return sameMachine(route, p) && route.Addr.Addr().String() == name }
		if p.Hello.Name == name || slices.ContainsFunc(f.routes, at) {
			matches = append(matches, p)
		}
	}
	return matches
}

// clusterToPin is "" if the lock is to stay as it is.
func clusterToPin(peers []protocol.Peer, pinned string) string {
	ids := protocol.Clusters(peers)
	if len(ids) == 1 && slices.ContainsFunc(peers, func(p protocol.Peer) bool {
		return p.Holder.ClusterID == ids[0] && (pinned == "" || p.Holder.Succeeds(pinned))
	}) {
		return ids[0]
	}
	return ""
}

// isMember reports whether p is that member of that cluster. A member that has lost its data
// disk has lost its certificate and perhaps its name too, so there what it says and its address count.
func isMember(p protocol.Peer, clusterID string, m protocol.Member) bool {
	return p.Hello.ClusterID == clusterID &&
		(p.Hello.Name == m.Name || p.Holder.Kind != trust.KindNode && p.Addr.Addr().String() == m.Address)
}

// addUnlisted adds the members that have answered to a roster that no server has given, so that a watch misses them.
func (f findings) addUnlisted(pinned string) {
	for _, p := range f.peers {
		id := p.Holder.ClusterID
		r := f.rosters[id]
		listed := slices.ContainsFunc(r.members, func(m protocol.Member) bool { return isMember(p, id, m) })
		if p.Holder.Kind == trust.KindNode && (pinned == "" || id == pinned) && !r.fresh && !listed {
			m := protocol.Member{Name: p.Holder.Name, Role: p.Holder.Role, Address: p.Addr.Addr().String()}
			f.rosters[id] = roster{members: append(slices.Clip(r.members), m)}
		}
	}
}

// silent returns the members that did not answer, by name.
func (f findings) silent() (silent []protocol.Member) {
	for id, r := range f.rosters {
		for _, m := range r.members {
			if !slices.ContainsFunc(f.peers, func(p protocol.Peer) bool { return isMember(p, id, m) }) {
				m.Ready = m.Ready && r.fresh
				silent = append(silent, m)
			}
		}
	}
	slices.SortFunc(silent, func(a, b protocol.Member) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Address, b.Address))
	})
	return silent
}
