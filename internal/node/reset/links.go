//go:build linux

package reset

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const podBridge = "cni0"

// k3sLinks is far fewer than netconf.Prefixes, which has Docker's and Tailscale's too.
var k3sLinks = []string{podBridge, "flannel.1", "flannel-v6.1", "flannel-wg", "flannel-wg-v6", "kube-ipvs0"}

// findLinks returns the pods' ends of their veth pairs, which only their bridge tells from others', and k3s's own
// links.
func findLinks() (pods, own []netlink.Link, err error) {
	all, err := netlink.LinkList()
	// The kernel is still taking the pods' namespaces apart.
	for tries := 0; errors.Is(err, netlink.ErrDumpInterrupted) && tries < 20; tries++ {
		all, err = netlink.LinkList()
	}
	if err != nil {
		return nil, nil, fmt.Errorf("list the network interfaces: %w", err)
	}
	bridge := slices.IndexFunc(all, func(l netlink.Link) bool { return l.Attrs().Name == podBridge })
	for _, link := range all {
		if slices.Contains(k3sLinks, link.Attrs().Name) {
			own = append(own, link)
		} else if bridge >= 0 && link.Type() == "veth" && link.Attrs().MasterIndex == all[bridge].Attrs().Index {
			pods = append(pods, link)
		}
	}
	return pods, own, nil
}

func deleteLinks(ctx context.Context) error {
	pods, own, err := findLinks()
	if err != nil {
		return err
	}
	for _, link := range slices.Concat(pods, own) {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := netlink.LinkDel(link); err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("delete the interface %s: %w", link.Attrs().Name, err)
		}
	}
	return nil
}
