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
}

const (
	// round is how long mDNS is queried. Greetings under way may take longer.
	round = 2500 * time.Millisecond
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
			tried: map[netip.AddrPort]bool{}, perAddr: map[netip.Addr]int{},
		}
		for _, known := range s.Known {
			g.work.Go(func() {
				for _, addr := range Resolve(ctx, known) {
					g.greet(addr, 0, nil)
				}
			})
		}
		g.work.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, round)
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

type greeter struct {
	Search
	ctx   context.Context
	work  sync.WaitGroup
	peers chan Peer

	mu      sync.Mutex
	tried   map[netip.AddrPort]bool
	perAddr map[netip.Addr]int
}

func (g *greeter) follow(l discovery.Lead) {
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
		select {
		case <-g.ctx.Done():
			return
		case <-time.After(delay):
		}
		switch p, err := Greet(g.ctx, g.Network, g.Credential, addr); {
		case err == nil:
			select {
			case g.peers <- p:
			case <-g.ctx.Done():
			}
		case silent != nil && errors.Is(err, context.DeadlineExceeded):
			silent()
		}
	})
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
