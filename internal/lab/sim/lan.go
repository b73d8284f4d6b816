//go:build linux

package sim

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/lab/sim/fakek3s"
	"github.com/prole-image/prole-image/internal/node/network"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

type lanState struct {
	// loss is the share of calls that lose their request, and again of those that lose their answer.
	loss float64
	// changedAt is when a partition or the loss last began or ended.
	changedAt time.Time
	// connections and answers count the calls of the machines, and the answers to their mDNS questions.
	connections, answers int
}

// Traffic returns how many connections the machines have made, and how many answers to mDNS they have had.
func (w *World) Traffic() (connections, answers int) {
	w.note(func() { connections, answers = w.lan.connections, w.lan.answers })
	return connections, answers
}

type linkState struct {
	down      bool
	changes   int
	changedAt time.Time
}

// SetLink pulls the machine's cable, or puts it back.
func (m *Machine) SetLink(up bool) {
	m.fault("has a link: %t", up)
	m.set(func() {
		m.link = linkState{!up, m.link.changes + 1, time.Now()}
		changes := fmt.Append(nil, m.link.changes)
		m.must(put(m.bootDisk(), plan.Write("/sys/class/net/eth0/carrier_changes", changes, "")))
	})
	m.wake()
}

// Partition cuts these machines off from the others and from the operators. They still reach each other.
// With none, it joins the LAN again.
func (w *World) Partition(apart ...*Machine) {
	switch {
	case len(apart) > 0:
		w.fault("*", "%v are cut off", apart)
	case slices.ContainsFunc(w.Machines(), func(m *Machine) bool { return m.get().side != 0 }):
		w.fault("*", "the LAN is whole")
	default:
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lan.changedAt = time.Now()
	for _, m := range w.machines {
		m.side = 0
	}
	for _, m := range apart {
		m.side = 1
	}
}

// SetLoss has the LAN lose that share of requests, and of answers.
func (w *World) SetLoss(share float64) {
	var old float64
	w.note(func() { old = w.lan.loss })
	if share != old {
		w.Logf("the LAN loses %.0f%%", 100*share)
		w.note(func() { w.lan.loss, w.lan.changedAt = share, time.Now() })
	}
}

// loses decides about one packet, which is rarer times less likely to be lost than the LAN's share says.
func (w *World) loses(effect string, rarer float64) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	lost := w.lan.loss > 0 && w.rand.Float64() < w.lan.loss/rarer
	if lost {
		w.effects[effect]++
	}
	return lost
}

func (w *World) latency() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	return time.Duration(1+w.rand.IntN(40)) * time.Millisecond
}

// reach returns the machine that answers at an address, or nil. from is nil for an operator.
func (w *World) reach(from *Machine, to netip.Addr) *Machine {
	w.mu.Lock()
	defer w.mu.Unlock()
	side := 0
	if from != nil {
		side = from.side
	}
	for _, m := range w.machines {
		self := m == from && (m.Addr == to || to.IsLoopback())
		linked := m.Addr == to && m.side == side && !m.link.down && (from == nil || !from.link.down)
		if m.boot != nil && (self || linked) {
			return m
		}
	}
	return nil
}

func (m *Machine) reachK3s(to netip.Addr) *fakek3s.Machine {
	if other := m.w.reach(m, to); other != nil {
		return other.K3s
	}
	return nil
}

// links is the host.Network of one process: one cable, with a lease that never changes.
type links struct{ *process }

func (l links) Choose(config.Network, netip.Addr, bool) (network.Link, error) {
	if l.m.get().link.down {
		return network.Link{}, &reason.Blocked{Code: reason.NoNetwork}
	}
	mac := append(net.HardwareAddr{2, 0}, l.m.Addr.AsSlice()...)
	return network.Link{Name: "eth0", Index: 2, MAC: mac, Addr: netip.PrefixFrom(l.m.Addr, 24)}, nil
}

func (l links) Announce(ad discovery.Advert, _ []net.Interface) error {
	l.m.set(func() {
		if l.ctx.Err() == nil {
			l.m.advert = ad
		}
	})
	return nil
}

func (links) Watch(context.Context, func()) error          { return nil }
func (links) Settle(network.Link, []string) (bool, error)  { return false, nil }
func (links) OtherFamily(network.Link) (netip.Addr, error) { return netip.Addr{}, nil }
func (links) Free(context.Context, network.Link, netip.Addr, time.Duration) (bool, error) {
	return false, nil
}

func (links) Hold(network.Link, netip.Addr) error { return errors.ErrUnsupported }
func (links) Interfaces([]string) []net.Interface { return nil }

// port is the protocol.Network of one process, or of an operator if that is nil.
type port struct {
	w *World
	p *process
}

func (p port) machine() *Machine {
	if p.p == nil {
		return nil
	}
	return p.p.m
}

// Ask plays mDNS, with a second question after a second.
func (p port) Ask(ctx context.Context, q discovery.Query, _ []net.Interface, found func(discovery.Lead)) error {
	for range 2 {
		for _, m := range p.w.Machines() {
			ad := m.get().advert
			wanted := ad.KeyFingerprint == q.KeyFingerprint && (ad.Server || !q.ServersOnly)
			if wanted && p.w.reach(p.machine(), m.Addr) != nil && !p.w.loses("an answer to mDNS is lost", 1) {
				p.w.note(func() { p.w.lan.answers++ })
				at := netip.AddrPortFrom(m.Addr, protocol.Port)
				found(discovery.Lead{Addr: at, Hint: ad.Hint, Server: ad.Server, Name: ad.Name})
			}
		}
		if !sleep(ctx, time.Second) {
			break
		}
	}
	<-ctx.Done()
	return nil
}

// listener is a process that answers the protocol, until ctx ends.
type listener struct {
	ctx context.Context
	*protocol.Server
}

func (p port) Serve(ctx context.Context, s *protocol.Server) error {
	m, l := p.p.m, &listener{ctx, s}
	m.set(func() {
		if ctx.Err() == nil {
			m.listener = l
		}
	})
	<-ctx.Done()
	m.set(func() {
		if m.listener == l {
			m.listener = nil
		}
	})
	return nil
}
