//go:build linux

package network

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// probes is how many times the kernel must give up on an address, each time after three requests.
	probes = 3
	// heldLifetime marks a held address: no lease is as long. It is still finite, so
	// that nothing takes the address for a configured one.
	heldLifetime = 1<<31 - 1
)

func held(a netlink.Addr) bool {
	return !permanent(a) && a.ValidLft > heldLifetime/2 && a.ValidLft <= heldLifetime
}

// Free reports whether no machine on link's network answers ARP for addr. It takes about ten seconds to say so.
func Free(ctx context.Context, link Link, addr netip.Addr) (bool, error) {
	entry := &netlink.Neigh{LinkIndex: link.Index, Family: netlink.FAMILY_V4, IP: addr.AsSlice()}
	for range probes {
		if err := netlink.NeighDel(entry); err != nil && !errors.Is(err, unix.ENOENT) {
			return false, fmt.Errorf("forget the neighbour %s: %w", addr, err)
		}
		if answered, err := probe(ctx, entry); answered || err != nil {
			return false, err
		}
	}
	return true, nil
}

// probe has the kernel resolve an entry, and waits for the outcome.
func probe(ctx context.Context, entry *netlink.Neigh) (answered bool, err error) {
	use := *entry
	use.Flags = netlink.NTF_USE
	if err := netlink.NeighSet(&use); err != nil {
		return false, fmt.Errorf("ask who has %s: %w", entry.IP, err)
	}
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	list := func() ([]netlink.Neigh, error) { return netlink.NeighList(entry.LinkIndex, entry.Family) }
	for {
		select {
		case <-ctx.Done():
			return false, fmt.Errorf("ask who has %s: %w", entry.IP, ctx.Err())
		case <-time.After(100 * time.Millisecond):
		}
		all, err := dump("neighbours", list)
		if err != nil {
			return false, err
		}
		i := slices.IndexFunc(all, func(n netlink.Neigh) bool { return n.IP.Equal(entry.IP) })
		if i >= 0 && all[i].State != netlink.NUD_INCOMPLETE {
			return all[i].State != netlink.NUD_FAILED, nil
		}
	}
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
