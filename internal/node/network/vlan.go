//go:build linux

package network

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// ourAlias marks the links that KeepVLAN keeps, the only ones that it ever deletes.
const ourAlias = "prole-image"

// vlanOf returns nothing for a link that is no VLAN's.
func vlanOf(link netlink.Link, all []netlink.Link) (tag int, port string) {
	vlan, ok := link.(*netlink.Vlan)
	if !ok {
		return 0, ""
	}
	if i := slices.IndexFunc(all, func(l netlink.Link) bool { return l.Attrs().Index == vlan.ParentIndex }); i >= 0 {
		port = all[i].Attrs().Name
	}
	return vlan.VlanId, port
}

// cabled picks among several ports the one on which the VLAN has a lease, else the first that has a cable.
func cabled(ports []Link, tag int) (Link, error) {
	usable, err := Usable(nil)
	if err != nil {
		return Link{}, err
	}
	for _, port := range ports {
		leased := func(l Link) bool { return l.VLAN == tag && l.Port == port.Name && l.class() != classLinkLocal }
		if slices.ContainsFunc(usable, leased) {
			return port, nil
		}
	}
	for _, port := range ports {
		link, err := raise(port.Name) // one that is down shows no cable
		if err != nil || link.Attrs().RawFlags&unix.IFF_LOWER_UP != 0 {
			return port, err
		}
	}
	return Link{}, reason.NoNetwork.Errorf("No wired interface has a cable.")
}

func raise(name string) (netlink.Link, error) {
	link, err := netlink.LinkByName(name)
	if err == nil && link.Attrs().Flags&net.FlagUp == 0 {
		err = netlink.LinkSetUp(link)
	}
	if err != nil {
		return nil, fmt.Errorf("bring up %s: %w", name, err)
	}
	return link, nil
}

// KeepVLAN makes link, if that is a VLAN's, and deletes any other that it has kept.
// The port under it stays up and without an address, so the machine is not on the untagged network as well.
func KeepVLAN(root string, manager netconf.Manager, link Link) error {
	aliases, _ := filepath.Glob(linkFile(root, "*", "ifalias")) // fails only on a bad pattern
	for _, alias := range aliases {
		if name := filepath.Base(filepath.Dir(alias)); readText(alias) == ourAlias {
			if err := dropUnless(link, name); err != nil {
				return fmt.Errorf("delete %s: %w", name, err)
			}
		}
	}
	if link.VLAN == 0 {
		return nil
	}
	// NetworkManager does all that, and may leave alone a link that another has made.
	if manager != netconf.NetworkManager {
		if err := makeVLAN(link); err != nil {
			return reason.InterfaceMissing.Errorf("%s cannot be made on %s: %v.", link.Name, link.Port, err)
		}
	}
	made, err := netlink.LinkByName(link.Name)
	if err != nil || made.Attrs().Alias == ourAlias {
		return nil //nolint:nilerr // Choose reports a link that is missing
	}
	return netlink.LinkSetAlias(made, ourAlias)
}

func dropUnless(wanted Link, name string) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	port, err := netlink.LinkByIndex(link.Attrs().ParentIndex)
	if err != nil || name == wanted.Name && port.Attrs().Name == wanted.Port {
		return err
	}
	return errors.Join(netlink.LinkDel(link), setIPv6(port.Attrs().Name, true))
}

func makeVLAN(link Link) error {
	if err := setIPv6(link.Port, false); err != nil {
		return err
	}
	port, err := raise(link.Port)
	if err != nil {
		return err
	}
	addrs, err := addresses(port)
	if err != nil {
		return err
	}
	for _, a := range addrs {
		// The manager may be taking it away too.
		if err := netlink.AddrDel(port, &a); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
			return err
		}
	}
	vlan := &netlink.Vlan{LinkAttrs: netlink.NewLinkAttrs(), VlanId: link.VLAN}
	vlan.Name, vlan.ParentIndex, vlan.Flags = link.Name, port.Attrs().Index, net.FlagUp
	if err := netlink.LinkAdd(vlan); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}

// setIPv6 is for a port, to which the kernel would give addresses without any manager.
func setIPv6(name string, on bool) error {
	path, disabled := "/proc/sys/net/ipv6/conf/"+name+"/disable_ipv6", "1"
	if on {
		disabled = "0"
	}
	if err := os.WriteFile(path, []byte(disabled), 0o644); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil // the kernel has no IPv6
}
