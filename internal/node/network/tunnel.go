//go:build linux

package network

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
)

// Tunnel returns link as seen through the tunnel of this name, if that is there and has addr.
// The hardware stays link's, and an address on a tunnel is a fixed one.
func Tunnel(link Link, name string, addr netip.Addr) (Link, bool) {
	tunnel, err := netlink.LinkByName(name)
	if err != nil {
		return link, false
	}
	addrs, err := dump("addresses", func() ([]netlink.Addr, error) { return netlink.AddrList(tunnel, netlink.FAMILY_V4) })
	if err != nil || !slices.ContainsFunc(addrs, func(a netlink.Addr) bool { return toAddr(a.IP) == addr }) {
		return link, false
	}
	link.Name, link.Index, link.Addr = name, tunnel.Attrs().Index, netip.PrefixFrom(addr, addr.BitLen())
	link.Static, link.Held = true, false
	return link, true
}
