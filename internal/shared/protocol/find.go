package protocol

import (
	"context"
	"errors"
	"iter"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Search is one round of looking for the machines of a cluster key.
type Search struct {
	Network    Network
	Credential *trust.Credential
	// Interfaces are queried by mDNS.
	Interfaces []net.Interface
	// Known are addresses or DNS names, with or without a port, that are tried without mDNS.
	Known []string
	// ServersOnly skips the machines that do not claim to be servers.
	ServersOnly bool
	// Silent, if set, is called from any goroutine for a machine that answered mDNS and then did not greet in time.
	Silent func()
	// Few, if not zero, is how many are greeted of the machines that differ only in their ID: the first that prove
	// their Hint. Every server is greeted even so, and every machine that gives none.
	Few int
	// Own is this machine's Hint, for which Few greets nobody.
	Own string
	// Behind, if set, is called from any goroutine when the hints put many of this machine's kind ahead of it.
	Behind func()
	// Enough, if set, is asked from any goroutine. Once it is true, no further machine with a Hint is greeted.
	Enough func() bool
	// Asking, if set, takes the place of Round: mDNS is queried until it is closed.
	Asking <-chan struct{}
}

const (
	// Round is how long mDNS is queried. Greetings under way may take longer.
	Round = 2500 * time.Millisecond
	// headStart lets a search that wants only one server end before the others
	// are greeted, and lets IPv4, which k3s needs, answer before IPv6.
	headStart = 300 * time.Millisecond
	// False answers can cost no more than this many connections.
	maxLeads        = 1024
	maxLeadsPerAddr = 4
)

// Peers yields each machine as soon as it has proved itself, once for each of
// its addresses. All are greeted at the same time, so one that stalls delays no other.
func (s Search) Peers(ctx context.Context) iter.Seq[Peer] {
	return func(yield func(Peer) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		g := &greeter{
			Search: s, ctx: ctx, peers: make(chan Peer),
			tried: map[netip.AddrPort]bool{}, perAddr: map[netip.Addr]int{}, failures: map[string]int{},
		}
		for _, known := range s.Known {
			g.work.Go(func() {
				for _, addr := range Resolve(ctx, known) {
					g.greet(addr, 0, nil)
				}
			})
		}
		g.work.Go(func() {
			ctx, cancel := s.whileAsking(ctx)
			defer cancel()
			query := discovery.Query{KeyFingerprint: s.Credential.FirstKey(), ServersOnly: s.ServersOnly}
			_ = s.Network.Ask(ctx, query, s.Interfaces, g.follow) // the known addresses remain
		})
		go func() {
			g.work.Wait()
			close(g.peers)
		}()
		for p := range g.peers {
			if !yield(p) {
				return
			}
		}
	}
}

func (s Search) whileAsking(ctx context.Context) (context.Context, func()) {
	if s.Asking == nil {
		return context.WithTimeout(ctx, Round)
	}
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		select {
		case <-ctx.Done():
		case <-s.Asking:
		}
	}()
	return ctx, cancel
}

type greeter struct {
	Search
	ctx   context.Context
	work  sync.WaitGroup
	peers chan Peer

	mu      sync.Mutex
	tried   map[netip.AddrPort]bool
	perAddr map[netip.Addr]int
	// hinted are the leads of which Few are greeted. due is true while a pick among them is about to be made.
	hinted []*hinted
	due    bool
	// failures counts, for each kind of hint, the greetings that have had no answer.
	failures map[string]int
}

func (g *greeter) follow(l discovery.Lead) {
	if g.Few > 0 && l.Hint != "" && !l.Server {
		g.consider(l)
		return
	}
	delay := headStart
	if l.Server && l.Addr.Addr().Is4() {
		delay = 0
	}
	g.greet(l.Addr, delay, g.Silent)
}

func (g *greeter) greet(addr netip.AddrPort, delay time.Duration, silent func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.tried[addr] || len(g.tried) >= maxLeads || g.perAddr[addr.Addr()] >= maxLeadsPerAddr {
		return
	}
	g.tried[addr] = true
	g.perAddr[addr.Addr()]++
	g.work.Go(func() {
		if g.sleep(delay) {
			_, _ = g.prove(addr, silent)
		}
	})
}

// sleep reports whether the search has lasted that long.
func (g *greeter) sleep(d time.Duration) bool {
	select {
	case <-g.ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// prove greets the machine at addr, and yields it.
func (g *greeter) prove(addr netip.AddrPort, silent func()) (Peer, error) {
	p, err := Greet(g.ctx, g.Network, g.Credential, addr)
	switch {
	case err == nil:
		select {
		case g.peers <- p:
		case <-g.ctx.Done():
		}
	case silent != nil && errors.Is(err, context.DeadlineExceeded):
		silent()
	}
	return p, err
}

// Resolve looks up an address or a DNS name, with or without a port.
func Resolve(ctx context.Context, known string) (addrs []netip.AddrPort) {
	host, port := known, uint64(Port)
	if h, p, err := net.SplitHostPort(known); err == nil {
		host = h
		port, _ = strconv.ParseUint(p, 10, 16) // port 0 answers nobody
	}
	ctx, cancel := context.WithTimeout(ctx, helloTimeout)
	defer cancel()
	ips, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host) // an unknown name is a machine that is not there
	for _, ip := range ips {
		addrs = append(addrs, netip.AddrPortFrom(ip.Unmap(), uint16(port)))
	}
	return addrs
}

// Clusters lists, in order, those of which peers prove to be members. It leaves
// out one that the operator has given up for another of them.
func Clusters(peers []Peer) (ids []string) {
	for _, p := range peers {
		id := p.Holder.ClusterID
		givenUp := slices.ContainsFunc(peers, func(other Peer) bool { return other.Holder.Succeeds(id) })
		if p.Holder.Kind == trust.KindNode && !givenUp {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}
