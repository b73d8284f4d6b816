//go:build linux

package lab

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"sync"

	"github.com/vishvananda/netlink"
)

const bridgeName = "br0"

// The last byte of a LAN's addresses. Those from 2 to 9 are left for scenarios
// to put in a node's config.
const (
	bridgeByte     = 1
	firstFixedByte = 10
	lastFixedByte  = 239
	firstPoolByte  = 240
	lastPoolByte   = 254
)

// LANConfig describes a network. The zero value is 192.0.2.0/24, with no DHCP and no router.
type LANConfig struct {
	// Prefix is an IPv4 /24. The other documentation ranges are 198.51.100.0/24 and 203.0.113.0/24.
	Prefix string
	// DHCP runs dnsmasq, which is also the name server that it offers.
	DHCP bool
	// Router makes the bridge the default route of hosts and DHCP clients. It
	// forwards nothing. Without one, a multicast socket must name its interface.
	Router bool
}

// LAN is a bridge in a namespace of its own. Do, Command and the like run in
// that namespace, at Addr, where no fault but an unplugged cable applies.
type LAN struct {
	*namespace
	Prefix netip.Prefix
	Addr   netip.Addr

	router bool
	dhcp   *dhcpServer // nil without DHCP

	mu    sync.Mutex
	taken map[netip.Addr]bool
}

// LAN makes a network.
func (l *Lab) LAN(cfg LANConfig) *LAN {
	l.t.Helper()
	prefix, err := netip.ParsePrefix(cmp.Or(cfg.Prefix, "192.0.2.0/24"))
	if err == nil && (!prefix.Addr().Is4() || prefix.Bits() != 24) {
		err = fmt.Errorf("%s is not an IPv4 /24", prefix)
	}
	l.must("make a LAN", err)
	ns, err := l.newNamespace(l.unique("lan"))
	l.must("make a LAN", err)

	lan := &LAN{namespace: ns, Prefix: prefix.Masked(), router: cfg.Router, taken: map[netip.Addr]bool{}}
	lan.Addr = lan.Nth(bridgeByte)
	lan.taken[lan.Addr] = true
	l.must("make the bridge", lan.Do(lan.addBridge))
	if cfg.DHCP {
		lan.dhcp, err = lan.startDHCP()
		l.must("start the DHCP server", err)
	}
	return lan
}

// Nth returns the LAN's address that ends in n. The lab never hands out 2 to 9 by itself.
func (lan *LAN) Nth(n byte) netip.Addr {
	bytes := lan.Prefix.Addr().As4()
	bytes[3] = n
	return netip.AddrFrom4(bytes)
}

func (lan *LAN) addBridge() error {
	for _, table := range []string{"iptables", "ip6tables", "arptables"} {
		// Where br_netfilter is loaded, it would inspect and reassemble what a switch only passes on.
		err := os.WriteFile("/proc/sys/net/bridge/bridge-nf-call-"+table, []byte("0"), 0)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	// With snooping and no querier, multicast would stop after some minutes.
	bridge := &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs(), MulticastSnooping: new(false)}
	bridge.Name = bridgeName
	bridge.HardwareAddr = lan.lab.newMAC()
	if err := netlink.LinkAdd(bridge); err != nil {
		return err
	}
	if err := netlink.AddrAdd(bridge, lan.netlinkAddr(lan.Addr)); err != nil {
		return err
	}
	return netlink.LinkSetUp(bridge)
}

func (lan *LAN) netlinkAddr(addr netip.Addr) *netlink.Addr {
	return &netlink.Addr{IPNet: &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(lan.Prefix.Bits(), 32)}}
}

// claim returns addr, or the lowest unused address if addr is zero. An address may
// be asked for twice, since a conflict is a fault worth staging.
func (lan *LAN) claim(addr netip.Addr) (netip.Addr, error) {
	lan.mu.Lock()
	defer lan.mu.Unlock()
	for n := byte(firstFixedByte); !addr.IsValid(); n++ {
		if n > lastFixedByte {
			return addr, fmt.Errorf("%s has no address left", lan.Prefix)
		}
		if !lan.taken[lan.Nth(n)] {
			addr = lan.Nth(n)
		}
	}
	if !lan.Prefix.Contains(addr) {
		return addr, fmt.Errorf("%s is not in %s", addr, lan.Prefix)
	}
	lan.taken[addr] = true
	return addr, nil
}

// attach adds an interface of the LAN's namespace to the bridge. Call it inside Do.
func attach(port string) error {
	bridge, err := netlink.LinkByName(bridgeName)
	if err != nil {
		return err
	}
	link, err := netlink.LinkByName(port)
	if err != nil {
		return err
	}
	// A port is no station, and should not announce itself as one.
	if err := os.WriteFile("/proc/sys/net/ipv6/conf/"+port+"/disable_ipv6", []byte("1"), 0); err != nil {
		return err
	}
	return netlink.LinkSetMaster(link, bridge)
}

// newMAC returns an address that is unique in the lab and the same in every run.
func (l *Lab) newMAC() net.HardwareAddr {
	n := l.next("mac")
	return net.HardwareAddr{0x52, 0x54, 0x00, 0x70, byte(n >> 8), byte(n)}
}

func (l *Lab) newPort() string { return fmt.Sprintf("port%d", l.next("port")) }
