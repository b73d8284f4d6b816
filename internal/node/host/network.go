//go:build linux

package host

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/node/network"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// Network is the kernel's links, addresses and routes, and the answers to mDNS. Package network has the contracts.
type Network interface {
	Watch(ctx context.Context, changed func()) error
	Choose(cfg config.Network, want netip.Addr, fallback bool) (network.Link, error)
	Settle(link network.Link, ignore []string) (changed bool, err error)
	OtherFamily(link network.Link) (netip.Addr, error)
	Free(ctx context.Context, link network.Link, addr netip.Addr, wait time.Duration) (bool, error)
	Hold(link network.Link, addr netip.Addr) error
	// Interfaces are those on which the node speaks mDNS.
	Interfaces(ignore []string) []net.Interface
	// Announce answers mDNS on exactly these interfaces.
	Announce(ad discovery.Advert, on []net.Interface) error
}

// Netlink is the Network of this process's namespace. The zero value is ready.
type Netlink struct{ responder discovery.Responder }

func (*Netlink) Watch(ctx context.Context, changed func()) error { return network.Watch(ctx, changed) }
func (*Netlink) OtherFamily(l network.Link) (netip.Addr, error)  { return l.OtherFamily() }
func (*Netlink) Hold(l network.Link, addr netip.Addr) error      { return network.Hold(l, addr) }

func (*Netlink) Choose(cfg config.Network, want netip.Addr, fallback bool) (network.Link, error) {
	return network.Choose(cfg, want, fallback)
}

func (*Netlink) Settle(l network.Link, ignore []string) (bool, error) {
	return network.Settle(l, ignore)
}

func (*Netlink) Free(ctx context.Context, l network.Link, addr netip.Addr, wait time.Duration) (bool, error) {
	return network.Free(ctx, l, addr, wait)
}

func (*Netlink) Interfaces(ignore []string) (all []net.Interface) {
	links, _ := network.Usable(ignore) // Choose reports a failure
	for _, link := range links {
		if iface, err := net.InterfaceByIndex(link.Index); err == nil {
			all = append(all, *iface)
		}
	}
	return all
}

func (n *Netlink) Announce(ad discovery.Advert, on []net.Interface) error {
	return n.responder.Update(ad, on)
}
