//go:build linux

package network

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// ourProtocol marks the routes that Settle adds, the only ones that it ever deletes.
	ourProtocol netlink.RouteProtocol = 112
	// lastResort loses to any route that a network manager makes.
	lastResort = 1 << 30
)

// route is a route of the main table.
type route struct {
	to       netip.Prefix
	via, src netip.Addr
	index    int
	metric   int
}

// Settle makes link carry the default route and its own subnet, by adding
// routes that win over those of other links. Where the machine has no default
// route at all it adds one, without which k3s does not start and services
// cannot be reached. It takes its own routes back once they are not needed.
//
// A link that has no router is not given the default route of one that has.
// Routes over tunnels and ignored interfaces are never competed with.
func Settle(link Link, ignore []string) (changed bool, err error) {
	links, err := dump("links", netlink.LinkList)
	if err != nil {
		return false, err
	}
	rivals := map[int]string{}
	for _, l := range links {
		if a := l.Attrs(); a.Index != link.Index && onLAN(l, ignore) {
			rivals[a.Index] = a.Name
		}
	}
	ours, theirs, err := mainTable()
	if err != nil {
		return false, err
	}
	wanted := wantedRoutes(link, theirs, rivals)
	// Old routes go first, since the kernel may take an old one for its replacement.
	for _, r := range ours {
		if !slices.Contains(wanted, r) {
			if err := netlink.RouteDel(r.netlink()); err != nil && !errors.Is(err, unix.ESRCH) {
				return changed, fmt.Errorf("delete the route to %s: %w", r.to, err)
			}
			changed = true
		}
	}
	for _, r := range wanted {
		if !slices.Contains(ours, r) {
			// Appending, because a plain add fails if any link has the same metric.
			if err := netlink.RouteAppend(r.netlink()); err != nil {
				return changed, fmt.Errorf("add a route to %s on %s: %w", r.to, link.Name, err)
			}
			changed = true
		}
	}
	for _, r := range theirs {
		if name, ok := rivals[r.index]; ok && r.to == link.Addr.Masked() && r.to.Addr().Is4() {
			set, err := answerOwnARPOnly(name)
			changed = changed || set
			if err != nil {
				return changed, err
			}
		}
	}
	return changed, nil
}

func mainTable() (ours, theirs []route, err error) {
	list, err := dump("routes", func() ([]netlink.Route, error) { return netlink.RouteList(nil, netlink.FAMILY_ALL) })
	for _, n := range list {
		r := route{toPrefix(n.Dst), toAddr(n.Gw), toAddr(n.Src), n.LinkIndex, n.Priority}
		if n.Protocol == ourProtocol {
			ours = append(ours, r)
		} else if n.Type == unix.RTN_UNICAST {
			theirs = append(theirs, r)
		}
	}
	return ours, theirs, err
}

func (r route) netlink() *netlink.Route {
	n := &netlink.Route{
		Dst: toIPNet(r.to), Gw: r.via.AsSlice(), Src: r.src.AsSlice(),
		LinkIndex: r.index, Priority: r.metric, Protocol: ourProtocol,
	}
	if !r.via.IsValid() {
		n.Scope = netlink.SCOPE_LINK
	}
	return n
}

// wantedRoutes depends on the routes of others alone, so a second pass wants the same.
// Each names link's address as its source, so the kernel drops it with the address.
func wantedRoutes(link Link, theirs []route, rivals map[int]string) []route {
	addr := link.Addr.Addr()
	everywhere := netip.PrefixFrom(addr, 0).Masked()
	subnet := route{to: link.Addr.Masked(), src: addr, index: link.Index}
	wanted := win(subnet, theirs, rivals)
	if link.Held {
		// etcd refuses a peer that calls from an address which its certificate does not name.
		wanted = halves(subnet)
	}
	if !slices.ContainsFunc(theirs, func(r route) bool { return r.to == everywhere }) {
		return append(wanted, route{to: everywhere, src: addr, index: link.Index, metric: lastResort})
	}
	if via := router(link, theirs, everywhere); via.IsValid() {
		wanted = append(wanted, win(route{to: everywhere, via: via, src: addr, index: link.Index}, theirs, rivals)...)
	}
	return wanted
}

// win returns the routes that make r's link the way to r.to; none if it already is.
func win(r route, theirs []route, rivals map[int]string) []route {
	own, rival := lastResort, lastResort
	for _, t := range theirs {
		if _, ok := rivals[t.index]; ok && t.to == r.to {
			rival = min(rival, t.metric)
		} else if t.index == r.index && t.to == r.to {
			own = min(own, t.metric)
		}
	}
	if rival == lastResort || own < rival {
		return nil
	}
	lowest := 0
	if r.to.Addr().Is6() {
		lowest = 1 // there 0 stands for 1024
	}
	if rival > lowest {
		r.metric = rival - 1
		return []route{r}
	}
	// No metric beats connman's, and it puts back a route that is moved; between
	// equal metrics the kernel changes its mind. Two longer prefixes always win.
	r.metric = lowest
	return halves(r)
}

// halves splits a route in two.
func halves(r route) []route {
	if r.to.IsSingleIP() {
		return nil
	}
	low, high := r, r
	bits, upper := r.to.Bits(), r.to.Addr().AsSlice()
	upper[bits/8] |= 0x80 >> (bits % 8)
	low.to, high.to = netip.PrefixFrom(r.to.Addr(), bits+1), netip.PrefixFrom(toAddr(upper), bits+1)
	return []route{low, high}
}

// router returns link's gateway, if it has one.
func router(link Link, theirs []route, everywhere netip.Prefix) netip.Addr {
	var shared netip.Addr
	var hosts []netip.Addr
	for _, r := range theirs {
		switch own := r.index == link.Index; {
		case r.to == everywhere && own && r.via.IsValid():
			return r.via
		case r.to == everywhere && link.Addr.Contains(r.via):
			shared = r.via
		case own && r.to.IsSingleIP() && !r.via.IsValid() && !r.src.IsValid() &&
			r.to.Addr().Is4() && link.Addr.Contains(r.to.Addr()):
			hosts = append(hosts, r.to.Addr())
		}
	}
	// connman may give a default route to one link only. On the others its host route to the gateway remains.
	if !shared.IsValid() && len(hosts) == 1 {
		return hosts[0]
	}
	return shared
}

// answerOwnARPOnly stops a second link on the subnet from answering for the
// chosen link's address, which would draw the cluster's inbound traffic to it.
func answerOwnARPOnly(name string) (changed bool, err error) {
	path := "/proc/sys/net/ipv4/conf/" + name + "/arp_ignore"
	if readText(path) != "0" {
		return false, nil
	}
	return true, os.WriteFile(path, []byte("1"), 0o644)
}

// DefaultSource is the address that the machine uses on its default route, which k3s takes unless told otherwise.
// It is zero if there is none.
func DefaultSource() netip.Addr {
	// Only the routing table is asked. The address is one for documentation.
	routes, err := netlink.RouteGet(net.IPv4(203, 0, 113, 255))
	if err != nil || len(routes) == 0 {
		return netip.Addr{}
	}
	return toAddr(routes[0].Src)
}
