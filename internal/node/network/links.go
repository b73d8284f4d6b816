//go:build linux

// Package network chooses the link and address that carry the cluster, and
// keeps the routes in line with that choice. Addresses are the network manager's
// business, except for one that an etcd member has to hold.
package network

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

type Link struct {
	Name     string
	Index    int
	MAC      net.HardwareAddr
	Wireless bool
	// VLAN is the tag of a VLAN's link, and Port the name of the interface under it.
	VLAN int
	Port string
	Addr netip.Prefix
	// Static says that the address has no lifetime. connman gives none to its
	// DHCP addresses either, so this is a hint and no promise.
	Static bool
	// Held says that the address is no lease, but was added by Hold.
	Held bool
}

// is reports whether the link suits a value of network.interface.
func (l Link) is(kind string) bool {
	switch kind {
	case "":
		return true
	case config.InterfaceWired:
		return !l.Wireless
	case config.InterfaceWiFi:
		return l.Wireless
	}
	return l.Name == kind
}

// The classes of address, best first.
const (
	classIPv4 = iota
	classIPv6
	classLinkLocal
)

func (l Link) class() int {
	switch addr := l.Addr.Addr(); {
	case addr.Is6():
		return classIPv6
	case addr.IsLinkLocalUnicast():
		return classLinkLocal
	}
	return classIPv4
}

// Usable returns each Ethernet or Wi-Fi link that has carrier and an address,
// with its best address: IPv4, else global IPv6, else 169.254/16. The best link is first.
func Usable(ignore []string) ([]Link, error) {
	all, err := candidates(ignore, "")
	var links []Link
	for _, l := range all {
		if !slices.ContainsFunc(links, func(seen Link) bool { return seen.Index == l.Index }) {
			links = append(links, l)
		}
	}
	return links, err
}

// Choose returns the link that is to carry the cluster, among those that cfg allows.
//
// A link that holds want, a static or remembered address, wins. If none does the
// best other is returned, so a caller that needs want compares. An IPv6 or
// 169.254/16 address often comes before DHCP has answered, so a link with
// nothing better counts only with fallback, which the caller sets after a wait.
func Choose(cfg config.Network, want netip.Addr, fallback bool) (Link, error) {
	all, err := candidates(cfg.Ignore, cfg.Interface)
	if err != nil {
		return Link{}, err
	}
	if cfg.VLAN == 0 {
		return choose(all, cfg.Interface, want, fallback)
	}
	tagged := slices.DeleteFunc(all, func(l Link) bool { return l.VLAN != cfg.VLAN })
	link, err := choose(tagged, "", want, fallback)
	if err != nil {
		return link, reason.InterfaceMissing.Errorf("network.vlan is %d. The switch must carry that tag on this port.",
			cfg.VLAN)
	}
	return link, nil
}

// OtherFamily returns the link's best address of the IP family that Addr is not of. It is zero if there is none.
func (l Link) OtherFamily() (netip.Addr, error) {
	all, err := candidates(nil, l.Name)
	for _, other := range all {
		addr := other.Addr.Addr()
		if other.Index == l.Index && addr.Is4() != l.Addr.Addr().Is4() && addr.IsGlobalUnicast() {
			return addr, nil
		}
	}
	return netip.Addr{}, err
}

func choose(all []Link, kind string, want netip.Addr, fallback bool) (Link, error) {
	all = slices.DeleteFunc(all, func(l Link) bool {
		wanted := l.Addr.Addr() == want && l.class() != classLinkLocal
		return !l.is(kind) || l.class() != classIPv4 && !fallback && !wanted
	})
	if len(all) == 0 {
		return Link{}, noLink(kind)
	}
	// A remembered 169.254/16 address must not keep the node from a real one.
	i := slices.IndexFunc(all, func(l Link) bool { return l.Addr.Addr() == want })
	if i >= 0 && (all[i].class() != classLinkLocal || all[0].class() == classLinkLocal) {
		return all[i], nil
	}
	return all[0], nil
}

func noLink(kind string) error {
	if kind == "" {
		return &reason.Blocked{Code: reason.NoNetwork}
	}
	return reason.InterfaceMissing.Errorf("network.interface is %s.", kind)
}

// candidates returns a Link for every usable address, best first. The interface
// that is named may be of any kind, such as a VPN's tunnel.
func candidates(ignore []string, named string) ([]Link, error) {
	links, err := dump("links", netlink.LinkList)
	if err != nil {
		return nil, err
	}
	addrs, err := addresses(nil)
	if err != nil {
		return nil, err
	}
	var all []Link
	for _, link := range links {
		const carrier = unix.IFF_UP | unix.IFF_LOWER_UP
		a := link.Attrs()
		if a.RawFlags&(carrier|unix.IFF_DORMANT) != carrier || !onLAN(link, ignore) && a.Name != named {
			continue
		}
		tag, port := vlanOf(link, links)
		for _, addr := range addrs {
			if addr.LinkIndex == a.Index && usableAddress(addr, a.RawFlags&unix.IFF_POINTOPOINT != 0) {
				all = append(all, Link{
					Name: a.Name, Index: a.Index, MAC: a.HardwareAddr, Wireless: isWireless("/", a.Name),
					Addr: toPrefix(addr.IPNet), Static: permanent(addr), Held: held(addr), VLAN: tag, Port: port,
				})
			}
		}
	}
	rank(all)
	return all, nil
}

// rank keeps the kernel's order within a link, which has the primary address first.
func rank(links []Link) {
	slices.SortStableFunc(links, func(a, b Link) int {
		return cmp.Or(a.class()-b.class(), falseFirst(a.Wireless, b.Wireless), cmp.Compare(a.Name, b.Name))
	})
}

func falseFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	}
	return 1
}

// onLAN tells Ethernet and Wi-Fi from loopback, tunnels and what the cluster or the user has claimed.
func onLAN(link netlink.Link, ignore []string) bool {
	a := link.Attrs()
	return a.EncapType == "ether" && link.Type() != "dummy" &&
		!netconf.IsClusterInterface(a.Name) && !text.HasPrefix(a.Name, ignore...)
}

func permanent(a netlink.Addr) bool { return a.Flags&unix.IFA_F_PERMANENT != 0 }

func usableAddress(a netlink.Addr, pointToPoint bool) bool {
	prefix := toPrefix(a.IPNet)
	addr := prefix.Addr()
	if addr.Is6() {
		// A /128 with a lifetime is from DHCPv6; one without is a virtual IP.
		const passing = unix.IFA_F_TENTATIVE | unix.IFA_F_DADFAILED | unix.IFA_F_TEMPORARY | unix.IFA_F_DEPRECATED
		return addr.IsGlobalUnicast() && a.Flags&passing == 0 && (pointToPoint || !prefix.IsSingleIP() || !permanent(a))
	}
	// On a LAN a /32 is a virtual IP, which moves between nodes.
	return (addr.IsGlobalUnicast() || addr.IsLinkLocalUnicast()) && (pointToPoint || !prefix.IsSingleIP())
}

func toAddr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

func device(index int) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}
}

func toIPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

func toPrefix(n *net.IPNet) netip.Prefix {
	if n == nil {
		return netip.Prefix{}
	}
	bits, _ := n.Mask.Size()
	return netip.PrefixFrom(toAddr(n.IP), bits)
}

// addresses lists those of a link, or with nil of all.
func addresses(link netlink.Link) ([]netlink.Addr, error) {
	return dump("addresses", func() ([]netlink.Addr, error) { return netlink.AddrList(link, netlink.FAMILY_ALL) })
}

// dump asks again when a change, such as a pod starting, interrupts the kernel's answer.
func dump[T any](what string, list func() ([]T, error)) ([]T, error) {
	for tries := 1; ; tries++ {
		items, err := list()
		if err == nil {
			return items, nil
		}
		if !errors.Is(err, netlink.ErrDumpInterrupted) || tries == 10 {
			return nil, fmt.Errorf("list %s: %w", what, err)
		}
	}
}

// Tunnel returns link as seen through the tunnel of this name, if that is there and has addr.
// The hardware stays link's, and an address on a tunnel is a fixed one.
func Tunnel(link Link, name string, addr netip.Addr) (Link, bool) {
	tunnel, err := netlink.LinkByName(name)
	if err != nil {
		return link, false
	}
	addrs, err := addresses(tunnel)
	if err != nil || !slices.ContainsFunc(addrs, func(a netlink.Addr) bool { return toAddr(a.IP) == addr }) {
		return link, false
	}
	link.Name, link.Index, link.Addr = name, tunnel.Attrs().Index, netip.PrefixFrom(addr, addr.BitLen())
	link.Static, link.Held = true, false
	return link, true
}

// burst is how long changes are gathered into one signal. A DHCP lease brings several.
const burst = 50 * time.Millisecond

// Watch calls changed, from another goroutine, after links, addresses or routes have changed.
func Watch(ctx context.Context, changed func()) error {
	// The messages are not parsed, so one plain socket does for the library's three subscriptions.
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("watch the network: %w", err)
	}
	socket := os.NewFile(uintptr(fd), "netlink")
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR |
		unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		_ = socket.Close()
		return fmt.Errorf("watch the network: %w", err)
	}
	context.AfterFunc(ctx, func() { _ = socket.Close() })
	go func() {
		for awaitBurst(socket) {
			changed()
		}
	}()
	return nil
}

// awaitBurst returns true at the end of a burst of messages, and false once the socket is closed.
func awaitBurst(socket *os.File) bool {
	var message [64]byte // the kernel drops the rest of each
	var deadline time.Time
	for socket.SetReadDeadline(deadline) == nil {
		_, err := socket.Read(message[:])
		// ENOBUFS means that messages were lost, which is news of a change too.
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return errors.Is(err, os.ErrDeadlineExceeded)
		}
		if deadline.IsZero() {
			deadline = time.Now().Add(burst)
		}
	}
	return false
}

// heldLifetime marks a held address: no lease is as long. It is still finite, so
// that nothing takes the address for a configured one.
const heldLifetime = 1<<31 - 1

func held(a netlink.Addr) bool {
	return !permanent(a) && a.ValidLft > heldLifetime/2 && a.ValidLft <= heldLifetime
}

// Hold adds addr to link, beside its lease. It lasts until the lease or the boot ends.
func Hold(link Link, addr netip.Addr) error {
	beside := toIPNet(netip.PrefixFrom(addr, link.Addr.Bits()))
	held := &netlink.Addr{IPNet: beside, ValidLft: heldLifetime, PreferedLft: heldLifetime}
	if err := netlink.AddrReplace(device(link.Index), held); err != nil {
		return fmt.Errorf("add %s to %s: %w", addr, link.Name, err)
	}
	return nil
}

// DropVirtual takes a virtual IP off whichever link has it. Only one with a full-length prefix is
// touched, as kube-vip adds it, so that a mistaken config cannot cost a machine its own address.
func DropVirtual(vip netip.Addr) error {
	all, err := addresses(nil)
	if err != nil {
		return err
	}
	for _, a := range all {
		if toPrefix(a.IPNet) != netip.PrefixFrom(vip, vip.BitLen()) {
			continue
		}
		if err := netlink.AddrDel(device(a.LinkIndex), &netlink.Addr{IPNet: a.IPNet}); err != nil {
			return fmt.Errorf("remove the virtual IP %s: %w", vip, err)
		}
	}
	return nil
}
