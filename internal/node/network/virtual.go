//go:build linux

package network

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
)

// DropVirtual takes a virtual IP off whichever link has it. Only one with a full-length prefix is
// touched, as kube-vip adds it, so that a mistaken config cannot cost a machine its own address.
func DropVirtual(vip netip.Addr) error {
	all, err := dump("addresses", func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return err
	}
	for _, a := range all {
		if toPrefix(a.IPNet) != netip.PrefixFrom(vip, vip.BitLen()) {
			continue
		}
		if err := netlink.AddrDel(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: a.LinkIndex}}, &netlink.Addr{IPNet: a.IPNet}); err != nil {
			return fmt.Errorf("remove the virtual IP %s: %w", vip, err)
		}
	}
	return nil
}
