//go:build linux

package network

import (
	"context"
	"errors"
	"fmt"
	"net"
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
	return a.Flags&unix.IFA_F_PERMANENT == 0 && a.ValidLft > heldLifetime/2 && a.ValidLft <= heldLifetime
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

// probe has the kernel resolve an entry, and waits for its verdict.
func probe(ctx context.Context, entry *netlink.Neigh) (answered bool, err error) {
	use := *entry
	use.Flags = netlink.NTF_USE
	if err := netlink.NeighSet(&use); err != nil {
		return false, fmt.Errorf("ask who has %s: %w", entry.IP, err)
	}
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	for {
		select {
		case <-ctx.Done():
			return false, fmt.Errorf("ask who has %s: %w", entry.IP, ctx.Err())
		case <-time.After(100 * time.Millisecond):
		}
		all, err := dump("neighbours", func() ([]netlink.Neigh, error) { return netlink.NeighList(entry.LinkIndex, entry.Family) })
		if err != nil {
			return false, err
		}
		if i := slices.IndexFunc(all, func(n netlink.Neigh) bool { return n.IP.Equal(entry.IP) }); i >= 0 && all[i].State != netlink.NUD_INCOMPLETE {
			return all[i].State != netlink.NUD_FAILED, nil
		}
	}
}

// Hold adds addr to link, beside its lease. It lasts until the lease or the boot ends.
func Hold(link Link, addr netip.Addr) error {
	device, err := netlink.LinkByIndex(link.Index)
	if err == nil {
		err = netlink.AddrReplace(device, &netlink.Addr{
			IPNet: &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(link.Addr.Bits(), addr.BitLen())}, ValidLft: heldLifetime, PreferedLft: heldLifetime,
		})
	}
	if err != nil {
		return fmt.Errorf("add %s to %s: %w", addr, link.Name, err)
	}
	return nil
}
