package operator

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os/exec"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/tailnet"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// rosterTimeout bounds the asking for a roster, and then the greeting of its
// members. Every command waits that long for a member that is off.
const rosterTimeout = 4 * time.Second

type roster struct {
	members []protocol.Member
	// fresh is false for one that is remembered from an earlier search.
	fresh bool
}

// rosters are keyed by cluster ID.
type rosters map[string]roster

// findings are the outcome of one search.
type findings struct {
	peers   []protocol.Peer
	rosters rosters
}

// search looks by mDNS, on the tailnet, at the known addresses, and at those that a server lists for its members.
func (o *Operator) search(ctx context.Context, also ...string) (findings, error) {
	interfaces, err := o.Interfaces()
	if err != nil {
		return findings{}, err
	}
	const usable = net.FlagUp | net.FlagMulticast
	interfaces = slices.DeleteFunc(interfaces, func(i net.Interface) bool {
		return i.Flags&(usable|net.FlagLoopback) != usable || netconf.IsClusterInterface(i.Name)
	})

	s := &searcher{op: o, asking: make(chan struct{}, 1),
		peers: map[string]protocol.Peer{}, rosters: rosters{}, greeted: map[netip.Addr]bool{}}
	if last := o.rosters.Load(); last != nil {
		s.mu.Lock()
		for id, r := range *last {
			s.rosters[id] = roster{members: r.members}
			s.greet(ctx, r.members)
		}
		s.mu.Unlock()
	}
	var offTailnet error
	if o.Tailnet != nil {
		s.work.Go(func() { offTailnet = s.greetTailnet(ctx) })
	}
	var unsent error
	mdns := protocol.Search{Network: o.Network, Credential: o.Credential, Interfaces: interfaces,
		Known: slices.Concat(o.known, also), Multicast: true, Unsent: func(err error) { unsent = err }}
	for p := range mdns.Peers(ctx) {
		s.add(ctx, p)
	}
	s.work.Wait()
	o.rosters.Store(&s.rosters)

	found := findings{rosters: s.rosters, peers: slices.SortedFunc(maps.Values(s.peers), func(a, b protocol.Peer) int {
		return cmp.Or(cmp.Compare(a.Hello.Name, b.Hello.Name), a.Addr.Compare(b.Addr))
	})}
	switch {
	case ctx.Err() != nil:
		return found, ctx.Err()
	case len(found.peers) == 0 && offTailnet != nil:
		return found, hint.With(fmt.Errorf("%w, and %w", ErrNobody, offTailnet),
			"put this computer on the cluster's tailnet, or on the LAN of one of its machines")
	case len(found.peers) == 0 && unsent != nil:
		return found, hint.With(fmt.Errorf("%w, and this computer refuses to %w", ErrNobody, unsent),
			"let UDP port 5353 out through its firewall, or pass --peer ADDRESS; "+
				"on macOS, allow the terminal under Privacy & Security, Local Network")
	case len(found.peers) == 0:
		return found, ErrNobody
	}
	if id := clusterToPin(found.peers, o.Lock.ClusterID); id != "" && o.SeenAlone != nil {
		o.SeenAlone(id)
	}
	return found, nil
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

type searcher struct {
	op   *Operator
	work sync.WaitGroup
	// asking lets a second server be asked for the roster only if the first has failed.
	asking chan struct{}

	mu      sync.Mutex
	peers   map[string]protocol.Peer
	rosters rosters
	greeted map[netip.Addr]bool
}

func (s *searcher) add(ctx context.Context, p protocol.Peer) {
	protocol.Scrub(&p.Hello)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.greeted[p.Addr.Addr()] = true
	// Keyed by the certificate too, so that no machine can hide another by repeating its greeting.
	id := p.Holder.KeyID + " " + p.Hello.ID
	old, seen := s.peers[id]
	// On a tailnet, only the address there is in the API's certificate.
	if !seen || !old.Addr.Addr().Is4() || s.op.Tailnet != nil && tailnet.Ranges[0].Contains(p.Addr.Addr()) {
		s.peers[id] = p
	}
	if !seen && p.Serves(s.op.Lock.ClusterID) {
		s.work.Go(func() { s.ask(ctx, p) })
	}
}

func (s *searcher) ask(ctx context.Context, server protocol.Peer) {
	s.asking <- struct{}{}
	defer func() { <-s.asking }()
	s.mu.Lock()
	answered := s.rosters[server.Holder.ClusterID].fresh
	s.mu.Unlock()
	if answered {
		return
	}
	call, cancel := context.WithTimeout(ctx, rosterTimeout)
	defer cancel()
	members, err := protocol.ListMembers.Call(call, s.op.Credential, server, protocol.None{})
	if err != nil {
		return // the report says that the roster is missing
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.rosters[server.Holder.ClusterID] = roster{members, true}
	s.greet(ctx, members)
}

// greet is called with mu held. A kubelet chooses its own address, so only a plain unicast one is tried.
func (s *searcher) greet(ctx context.Context, members []protocol.Member) {
	for _, m := range members {
		if addr, err := netip.ParseAddr(m.Address); err == nil && addr.IsGlobalUnicast() {
			s.greetAt(ctx, addr)
		}
	}
}

func (s *searcher) greetTailnet(ctx context.Context) error {
	peers, err := s.op.Tailnet(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, addr := range peers {
		s.greetAt(ctx, addr)
	}
	return err
}

// greetAt is called with mu held.
func (s *searcher) greetAt(ctx context.Context, addr netip.Addr) {
	if s.greeted[addr] {
		return
	}
	s.greeted[addr] = true
	s.work.Go(func() {
		call, cancel := context.WithTimeout(ctx, rosterTimeout)
		defer cancel()
		p, err := protocol.Greet(call, s.op.Network, s.op.Credential, netip.AddrPortFrom(addr, protocol.Port))
		if err == nil {
			s.add(ctx, p)
		}
	})
}

// isMember reports whether p is that member of that cluster. A member that has lost its data
// disk has lost its certificate and perhaps its name too, so there what it says and its address count.
func isMember(p protocol.Peer, clusterID string, m protocol.Member) bool {
	return p.Hello.ClusterID == clusterID &&
		(p.Hello.Name == m.Name || p.Holder.Kind != trust.KindNode && p.Addr.Addr().String() == m.Address)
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

const tailscaleTimeout = 5 * time.Second

// tailnetPeers asks this computer's Tailscale for the machines that could be nodes.
func tailnetPeers(ctx context.Context) ([]netip.Addr, error) {
	program, err := exec.LookPath("tailscale")
	if err != nil && runtime.GOOS == "darwin" {
		// The app puts nothing on the PATH unless it is asked to.
		program, err = exec.LookPath("/Applications/Tailscale.app/Contents/MacOS/Tailscale")
	}
	if err != nil {
		return nil, errors.New("this computer has no tailscale command")
	}
	ctx, cancel := context.WithTimeout(ctx, tailscaleTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, "status", "--json")
	cmd.Env, cmd.WaitDelay = append(cmd.Environ(), "TAILSCALE_BE_CLI=1"), time.Second // or the app may open its window
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("`tailscale status` fails: %w", err)
	}
	s, err := tailnet.ReadStatus(bytes.NewReader(out))
	if err == nil && s.BackendState != tailnet.Running {
		return nil, errors.New("this computer's Tailscale is not connected")
	}
	return s.Candidates(), err
}
