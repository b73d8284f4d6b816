package config

import (
	"fmt"
	"maps"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// Matches reports whether id, a MAC address or a serial number in any usual
// spelling, is this machine's. Leading zeros of a serial number do not count.
func (n Node) Matches(id string) bool {
	key := matchKey(id)
	return key != "" && key == matchKey(n.Match)
}

// Key tells the entries of one config apart. It is empty for the zero Node.
func (n Node) Key() string {
	if n.Match != "" {
		return "match " + n.Match
	}
	return n.Name
}

// FindNode returns the entry that matches one of a machine's ids,
// or else the one that has its name and no match, or else the zero Node.
func FindNode(nodes []Node, name string, ids ...string) (found Node) {
	for _, n := range nodes {
		if slices.ContainsFunc(ids, n.Matches) {
			return n
		}
		if n.Match == "" && n.Name == name {
			found = n
		}
	}
	return found
}

// CheckName is for a node's name from elsewhere than the config.
func CheckName(name string) error {
	f := formatNamed("host")
	if !regexp.MustCompile(f.pattern).MatchString(name) {
		return hint.With(fmt.Errorf("%.80q is not %s", name, f.what), "%s", f.fix)
	}
	return nil
}

func matchKey(id string) string { return strings.TrimLeft(canonicalID(id), "0") }

// canonicalID puts a MAC address into lower case with colons, and anything else into lower case.
func canonicalID(id string) string {
	id = strings.ToLower(strings.TrimSpace(id))
	groups := strings.FieldsFunc(id, func(c rune) bool { return strings.ContainsRune(":-. ", c) })
	if len(groups) == 6 {
		for i, g := range groups {
			if len(g) == 1 { // as arp prints them on macOS
				groups[i] = "0" + g
			}
		}
	}
	digits := strings.Join(groups, "")
	if len(digits) == 12 && !slices.ContainsFunc(groups, func(g string) bool { return len(g) != len(groups[0]) }) {
		if mac, err := net.ParseMAC(digits[:4] + "." + digits[4:8] + "." + digits[8:]); err == nil {
			return mac.String()
		}
	}
	return id
}

func (l *loader) checkNodes(c *Config) {
	matches, hostnames, addresses := map[string]string{}, map[string]string{}, map[string]string{}
	servers := 0
	for i := range c.Nodes {
		n, key := &c.Nodes[i], item("nodes", i)
		l.checkMatch(key+".match", n)
		l.once(matches, key+".match", n.Match)
		l.once(hostnames, key+".name", n.Name)
		if addr := l.checkAddress(key, n); addr.IsValid() {
			l.once(addresses, key+".address", addr.String())
		}
		if n.Role == RoleServer {
			servers++
			if servers == c.Servers+1 && !l.unread["servers"] {
				l.fault(key+".role", fmt.Sprintf("makes %d servers, and servers is %d", servers, c.Servers),
					"raise servers, or make this node an agent")
			}
		}
		for _, name := range slices.Sorted(maps.Keys(n.Labels)) {
			l.checkNodeLabel(child(key+".labels", name), name, n.Labels[name])
		}
		for j, taint := range n.Taints {
			l.checkTaint(item(key+".taints", j), taint)
		}
		if n.Storage != nil {
			l.checkStorage(key+".storage", n.Storage)
		}
		if n.Network != nil {
			l.checkNetwork(key+".network", n.Network)
		}
		n.System = l.checkSystem(key, n.System)
		l.checkNodeK3s(key+".k3s", n, c.K3s.NewKeys)
	}
}

func (l *loader) checkMatch(key string, n *Node) {
	id := canonicalID(n.Match)
	mac, err := net.ParseMAC(id)
	_, notAddress := netip.ParseAddr(id)
	switch {
	case n.Match == "" && n.Name == "":
		l.fault(key, "is missing", "add a MAC address or a serial number, or the name that the machine is flashed with")
	case n.Match == "", err == nil && len(mac) == 6:
	case strings.Contains(id, ":"), l.matches(`^\w\w([- ]\w{1,3}){3,6}$`, id):
		l.fault(key, quote(n.Match)+" is not a MAC address", "write six pairs of hex digits, such as dc:a6:32:01:02:03")
	case notAddress == nil, !l.matches(`^[ -~]{4,64}$`, id), matchKey(id) == "":
		l.fault(key, quote(n.Match)+" is neither a MAC address nor a serial number",
			"copy one from the machine's label, or from `ip link` on it")
	}
	n.Match = id
}

// checkAddress returns the node's static address, if it has a good one.
func (l *loader) checkAddress(key string, n *Node) netip.Addr {
	for i := range n.DNS {
		l.address(item(key+".dns", i), &n.DNS[i])
	}
	if n.Address == "" {
		if n.Gateway != "" || len(n.DNS) > 0 {
			l.fault(key+".address", "is missing, so gateway and dns would have no effect",
				"add a static address, or remove them to use DHCP")
		}
		return netip.Addr{}
	}
	var gateway netip.Addr
	if n.Gateway != "" {
		gateway = l.address(key+".gateway", &n.Gateway)
	}
	prefix, err := netip.ParsePrefix(n.Address)
	if err != nil {
		l.fault(key+".address", quote(n.Address)+" is not an address with a prefix length",
			"write it like 192.0.2.10/24")
		return netip.Addr{}
	}
	n.Address = prefix.String()
	addr := prefix.Addr()
	edge := isEdge(addr, prefix) && prefix.Bits() < addr.BitLen()-1
	if !addr.IsGlobalUnicast() || addr.Is4In6() || prefix.IsSingleIP() || edge {
		l.fault(key+".address", n.Address+" is not the address of a host on a LAN",
			"use a free address, and the prefix length of the LAN, such as /24")
		return netip.Addr{}
	}
	for _, taken := range l.clusterRanges {
		if taken.Overlaps(prefix) {
			l.fault(key+".address", fmt.Sprintf("%s overlaps %s, which is for pods or services", prefix, taken),
				"move cluster-cidr or service-cidr, under k3s.server, off the LAN's range")
		}
	}
	onLink := prefix.Contains(gateway) || addr.Is6() && gateway.Is6() && gateway.IsLinkLocalUnicast()
	if gateway.IsValid() && (gateway == addr || !onLink) {
		l.fault(key+".gateway", fmt.Sprintf("%s is not another host in %s", gateway, prefix.Masked()),
			"give the router's address on that LAN")
	}
	return addr
}

// isEdge reports whether addr is that of the network itself, or its broadcast address.
func isEdge(addr netip.Addr, lan netip.Prefix) bool {
	return addr == lan.Masked().Addr() || addr.Is4() && !lan.Contains(addr.Next())
}

// address parses text, and puts it into canonical form.
func (l *loader) address(key string, text *string) netip.Addr {
	addr, err := netip.ParseAddr(*text)
	if err != nil || addr.Zone() != "" || addr.IsUnspecified() {
		l.fault(key, quote(*text)+" is not an IP address", "write it like 192.0.2.1")
		return netip.Addr{}
	}
	*text = addr.String()
	return addr
}

// checkNodeLabel also accepts role labels, which a server sets on the node's behalf.
func (l *loader) checkNodeLabel(key, name, value string) {
	switch role, isRole := strings.CutPrefix(name, "node-role.kubernetes.io/"); {
	case !isRole:
		l.checkLabel(key, name, value)
	case role == "control-plane", role == "master", role == "etcd":
		l.fault(key, "is set by k3s, on servers", "remove it, and write `role: server` if that is what you mean")
	case l.hasFormat(key, name, "label-key"):
		l.hasFormat(key, value, "label-value")
	}
}

func (l *loader) checkLabel(key, name, value string) {
	if l.hasFormat(key, name, "label-key") && l.hasFormat(key, value, "label-value") && reservedLabel(name) {
		l.fault(key, quote(name)+" is reserved by Kubernetes, and would stop the kubelet",
			"use a name outside kubernetes.io and k8s.io, or one under node.kubernetes.io/; "+
				"a role label goes in nodes[].labels")
	}
}

// reservedLabel reports whether a kubelet refuses to give itself this label.
func reservedLabel(name string) bool {
	domain, _, found := strings.Cut(name, "/")
	under := func(parent string) bool { return found && strings.HasSuffix("."+domain, "."+parent) }
	switch name {
	case "kubernetes.io/hostname", "kubernetes.io/os", "kubernetes.io/arch",
		"topology.kubernetes.io/zone", "topology.kubernetes.io/region",
		"beta.kubernetes.io/os", "beta.kubernetes.io/arch", "beta.kubernetes.io/instance-type",
		"failure-domain.beta.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/region":
		return false
	}
	return (under("kubernetes.io") || under("k8s.io")) &&
		!under("node.kubernetes.io") && !under("kubelet.kubernetes.io")
}

func (l *loader) checkTaint(key, taint string) {
	effects := []string{"NoSchedule", "PreferNoSchedule", "NoExecute"}
	pair, effect, found := strings.Cut(taint, ":")
	name, value, _ := strings.Cut(pair, "=")
	switch {
	case !found:
		l.fault(key, quote(taint)+" has no effect", "write it like dedicated=gpu:NoSchedule")
	case !slices.Contains(effects, effect):
		l.fault(key, quote(effect)+" is not a taint's effect", choose(effect, effects))
	case l.hasFormat(key, name, "label-key"):
		l.hasFormat(key, value, "label-value")
	}
}
