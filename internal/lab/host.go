//go:build linux

package lab

import (
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const hostInterface = "eth0"

// Host is a network namespace with one interface, eth0, on a LAN. It shares
// this machine's kernel, clock and files, so it is no place for a kubelet.
type Host struct {
	*namespace
	Name string
	MAC  net.HardwareAddr
	Addr netip.Addr
	// LinkLocal is the IPv6 address of eth0, without a zone.
	LinkLocal netip.Addr

	lan  *LAN
	port string
}

// Host adds a host at the lowest unused address.
func (lan *LAN) Host(name string) *Host {
	lan.lab.t.Helper()
	return lan.HostAt(name, netip.Addr{})
}

// HostAt adds a host at the given address.
func (lan *LAN) HostAt(name string, addr netip.Addr) *Host {
	l := lan.lab
	l.t.Helper()
	action := "add host " + name
	addr, err := lan.claim(addr)
	l.must(action, err)
	ns, err := l.newNamespace(name)
	l.must(action, err)

	h := &Host{namespace: ns, Name: name, MAC: l.newMAC(), Addr: addr, lan: lan, port: l.newPort()}
	l.must(action, h.Do(h.addInterface))
	l.must(action, lan.Do(func() error { return attach(h.port) }))
	h.LinkUp()
	return h
}

// addInterface makes the veth pair from the host's side, which gives eth0 the same
// index in every host. Go keeps one cache of IPv6 zones for all namespaces.
func (h *Host) addInterface() error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr = hostInterface, h.MAC
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerNamespace = h.port, netlink.NsFd(h.lan.file.Fd())
	if err := netlink.LinkAdd(veth); err != nil {
		return err
	}
	if err := netlink.AddrAdd(veth, h.lan.netlinkAddr(h.Addr)); err != nil {
		return err
	}
	if err := netlink.LinkSetUp(veth); err != nil {
		return err
	}
	if !h.lan.router {
		return nil
	}
	return netlink.RouteAdd(&netlink.Route{LinkIndex: veth.Index, Gw: h.lan.Addr.AsSlice()})
}

// KnowNeighbours gives the host permanent entries for the others. The kernel has room for about a thousand learned
// ones in all namespaces together, which a crowd would use up.
func (h *Host) KnowNeighbours(others []*Host) {
	h.lab.t.Helper()
	h.lab.must("add neighbours to "+h.Name, h.Do(func() error {
		link, err := netlink.LinkByName(hostInterface)
		for _, other := range others {
			for _, addr := range []netip.Addr{other.Addr, other.LinkLocal} {
				if err == nil && other != h {
					err = netlink.NeighSet(&netlink.Neigh{
						LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: addr.AsSlice(),
						HardwareAddr: other.MAC,
					})
				}
			}
		}
		return err
	}))
}

// LinkDown pulls the host's cable: eth0 keeps its address and loses its carrier.
func (h *Host) LinkDown() {
	h.lab.t.Helper()
	h.lab.must("unplug "+h.Name, h.lan.Do(func() error { return setLink(h.port, false) }))
}

// LinkUp puts the cable back, and returns once packets pass.
func (h *Host) LinkUp() {
	h.lab.t.Helper()
	action := "plug in " + h.Name
	h.lab.must(action, h.lan.Do(func() error { return setLink(h.port, true) }))
	// The kernel acts on a new carrier, at each end, a moment later.
	h.lab.must(action, Eventually(10*time.Second, func() error {
		return errors.Join(
			h.lan.Do(func() error { return checkCarrier(h.port) }),
			h.Do(func() error { return checkCarrier(hostInterface) }),
			h.Do(h.readLinkLocal))
	}))
}

func checkCarrier(name string) error {
	link, err := netlink.LinkByName(name)
	if err == nil && link.Attrs().OperState != netlink.OperUp {
		return errors.New(name + " has no carrier")
	}
	return err
}

func (h *Host) readLinkLocal() error {
	link, err := netlink.LinkByName(hostInterface)
	if err != nil {
		return err
	}
	addrs, err := netlink.AddrList(link, netlink.FAMILY_V6)
	if err != nil {
		return err
	}
	for _, a := range addrs {
		if a.IP.IsLinkLocalUnicast() && a.Flags&unix.IFA_F_TENTATIVE == 0 {
			if !h.LinkLocal.IsValid() {
				h.LinkLocal, _ = netip.AddrFromSlice(a.IP)
			}
			return nil
		}
	}
	return errors.New(hostInterface + " has no link-local address")
}

func (h *Host) ports() []string { return []string{h.port} }
