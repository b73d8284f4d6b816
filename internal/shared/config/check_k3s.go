package config

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
)

// defaultPods is k3s's cluster-cidr.
const defaultPods = "10.42.0.0/16"

func (l *loader) checkK3s(c *Config) {
	k := &c.K3s
	for i, image := range k.Images {
		k.Images[i] = l.localFile(item("k3s.images", i), image)
	}
	l.checkK3sKeys("k3s.server", k.Server, RoleServer, k.NewKeys)
	l.checkK3sKeys("k3s.agent", k.Agent, RoleAgent, k.NewKeys)
	if _, ok := k.Server["datastore-endpoint"]; ok && c.Servers > 1 {
		l.fault("k3s.server.datastore-endpoint",
			fmt.Sprintf("cannot go with servers: %d, which means embedded etcd", c.Servers), "remove it")
	}
	l.clusterRanges = l.checkRanges(k.Server)
}

func (l *loader) checkNodeK3s(key string, n *Node, newKeys []string) {
	newKeys = slices.Concat(newKeys, n.K3s.NewKeys)
	l.checkK3sKeys(key+".server", n.K3s.Server, RoleServer, newKeys)
	l.checkK3sKeys(key+".agent", n.K3s.Agent, RoleAgent, newKeys)
	for _, name := range slices.Sorted(maps.Keys(n.K3s.Server)) {
		if IsSharedKey(name) {
			l.fault(child(key+".server", name), "must be equal on all servers, so one node cannot set it",
				"move it to k3s.server at the top level")
		}
	}
	if n.Role == RoleAgent && len(n.K3s.Server) > 0 {
		l.fault(key+".server", "has no effect on a node whose role is agent", "put the keys under agent")
	}
	if n.Role == RoleServer && len(n.K3s.Agent) > 0 {
		l.fault(key+".agent", "has no effect on a node whose role is server", "put the keys under server")
	}
}

func (l *loader) checkK3sKeys(section string, keys K3sKeys, role Role, newKeys []string) {
	for _, written := range slices.Sorted(maps.Keys(keys)) {
		key := child(section, written)
		name, appends := strings.CutSuffix(written, "+")
		group, known := k3sGroupOf(name)
		_, alsoPlain := keys[name]
		switch {
		case ownedKey(name) != "":
			l.fault(key, "is set by prole-image", ownedKey(name))
		case appends && alsoPlain:
			l.fault(key, name+" is set beside it", "put all the items into one list")
		case !known && slices.Contains(newKeys, name):
		case !known:
			fix := "if it is newer than this tool, list it under k3s.new-keys"
			if near := nearest(name, k3sKeysFor(role)); near != "" {
				fix = fmt.Sprintf("did you mean %q? Or, %s", near, fix)
			}
			l.fault(key, "is not a known k3s key", fix)
		case !group.suits(role):
			l.fault(key, fmt.Sprintf("is for %ss only; a k3s %s does not take it", group.only, role),
				"move it under "+string(group.only))
		case appends && group.kind != k3sList:
			l.fault(key, "is not a list, so + cannot add to it", "write "+name)
		case keys[written].List && group.kind != k3sList:
			l.fault(key, "takes one value, not a list", "remove the brackets")
		default:
			value := keys[written]
			value.List = group.kind == k3sList
			for i := range value.Items {
				if !isSkipped(value.Items[i]) {
					l.checkK3sType(key, group.kind, &value.Items[i])
					l.checkK3sItem(key, name, value.Items[i])
				}
			}
			keys[written] = value
			l.checkEtcdDirs(key, K3sKeys{written: value})
		}
	}
}

// checkEtcdDirs refuses what would hide etcd from k3s, which knows a member by db/etcd/member/wal, and restores there.
func (l *loader) checkEtcdDirs(key string, keys K3sKeys) {
	for _, flag := range []string{"data-dir", "wal-dir"} {
		if keys.Flag("etcd-arg", flag) != nil {
			l.fault(key, "sets etcd's "+flag+", but k3s looks for etcd's files only in its own directory",
				"remove it; that directory is on the data disk")
		}
	}
}

func (l *loader) checkK3sType(key string, kind k3sType, text *string) {
	switch kind {
	case k3sBool:
		*text = strconv.FormatBool(l.boolean(key, *text))
	case k3sInt:
		n, err := strconv.ParseUint(*text, 10, 31)
		if err != nil {
			l.fault(key, quote(*text)+" is not a whole number", "write digits only")
		}
		// k3s would read a leading zero as octal.
		*text = strconv.FormatUint(n, 10)
	case k3sDuration:
		if _, err := time.ParseDuration(*text); err != nil {
			l.fault(key, quote(*text)+" is not a duration", "write it like 90s, 5m or 48h")
		}
	case k3sList:
		if *text == "" {
			l.fault(key, "has an empty item", "remove it")
		}
	}
}

// checkK3sItem knows the keys whose bad values would otherwise show only on the node.
func (l *loader) checkK3sItem(key, name, text string) {
	if choices := k3sChoices(name); choices != nil && !slices.Contains(choices, text) {
		l.fault(key, "cannot be "+quote(text), choose(text, choices))
	}
	switch name {
	case "node-label":
		for _, label := range commaItems(text) {
			labelKey, value, _ := strings.Cut(label, "=")
			l.checkLabel(key, labelKey, value)
		}
	case "node-taint":
		for _, taint := range commaItems(text) {
			l.checkTaint(key, taint)
		}
	case "node-ip", "node-external-ip", "advertise-address", "bind-address":
		for _, addr := range commaItems(text) {
			if _, err := netip.ParseAddr(addr); err != nil {
				l.fault(key, quote(addr)+" is not an IP address", "write it like 192.0.2.10, with no prefix length")
			}
		}
	case "kubelet-arg":
		if flag, _ := splitFlag(text); flag == "hostname-override" && strings.Contains(text, "=") {
			l.fault(key, "sets hostname-override, and prole-image names the Node", ownedKey("node-name"))
		}
	case "write-kubeconfig-mode", "service-node-port-range", "etcd-snapshot-schedule-cron":
		l.hasFormat(key, text, name)
	}
}

// commaItems splits as k3s does, which takes a,b for [a, b].
func commaItems(texts ...string) []string {
	return strings.FieldsFunc(strings.Join(texts, ","), func(c rune) bool { return c == ',' })
}

// serverList returns a list key's items, and the key as it was written.
func serverList(server K3sKeys, name string) (key string, list []string) {
	if _, ok := server[name+"+"]; ok {
		name += "+"
	}
	return "k3s.server." + name, commaItems(server[name].Items...)
}

// Flag returns the values that a key such as kubelet-arg gives to one flag.
func (k K3sKeys) Flag(key, flag string) (values []string) {
	for _, arg := range slices.Concat(k[key].Items, k[key+"+"].Items) {
		if name, value := splitFlag(arg); name == flag {
			values = append(values, value)
		}
	}
	return values
}

// splitFlag reads an item of a key such as kubelet-arg.
func splitFlag(arg string) (name, value string) {
	name, value, _ = strings.Cut(strings.TrimLeft(arg, "-"), "=")
	return strings.ReplaceAll(name, "_", "-"), value
}

// rangeOf returns the first of ranges that holds addr, or the zero Prefix.
func rangeOf(addr netip.Addr, ranges []netip.Prefix) netip.Prefix {
	if i := slices.IndexFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) }); i >= 0 {
		return ranges[i]
	}
	return netip.Prefix{}
}

// Pods returns the pods' ranges, by a server's keys.
func (k K3sKeys) Pods() (pods []netip.Prefix) {
	_, list := serverList(k, "cluster-cidr")
	if len(list) == 0 {
		list = []string{defaultPods}
	}
	for _, text := range list {
		if prefix, err := netip.ParsePrefix(text); err == nil {
			pods = append(pods, prefix.Masked())
		}
	}
	return pods
}

func (l *loader) ranges(server K3sKeys, name, standard string) (key string, ranges []netip.Prefix) {
	key, list := serverList(server, name)
	if len(list) == 0 {
		list = []string{standard}
	}
	if len(list) > 2 {
		l.fault(key, "has more than two ranges", "give one, or one of IPv4 and one of IPv6")
		return key, nil
	}
	for _, text := range slices.DeleteFunc(list, isSkipped) {
		prefix, err := netip.ParsePrefix(text)
		if err != nil {
			l.fault(key, quote(text)+" is not an address range", "write it like "+standard)
			continue
		}
		ranges = append(ranges, prefix)
	}
	return key, ranges
}

func (l *loader) checkRanges(server K3sKeys) []netip.Prefix {
	podKey, pods := l.ranges(server, "cluster-cidr", defaultPods)
	key, services := l.ranges(server, "service-cidr", "10.43.0.0/16")
	// k3s gives a range that is not set the family of the node's address.
	both := l.given(key) && l.given(podKey)
	if !l.given(key) {
		key = podKey
	}
	for _, p := range pods {
		for _, s := range services {
			if p.Overlaps(s) {
				l.fault(key, fmt.Sprintf("the pods' range %s overlaps the services' range %s", p, s),
					"give cluster-cidr and service-cidr separate ranges")
			}
		}
	}
	sameFamily := func(p, s netip.Prefix) bool { return !both || p.Addr().Is4() == s.Addr().Is4() }
	if len(pods) > 0 && len(services) > 0 && !slices.EqualFunc(pods, services, sameFamily) {
		l.fault(key, fmt.Sprintf("the pods' %v and the services' %v differ in their IP families", pods, services),
			"give cluster-cidr and service-cidr each IPv4, IPv6 or both, in the same order")
	}
	key, list := serverList(server, "cluster-dns")
	for _, text := range slices.DeleteFunc(list, isSkipped) {
		addr := l.address(key, &text)
		if addr.IsValid() && len(services) > 0 && !rangeOf(addr, services).IsValid() {
			l.fault(key, fmt.Sprintf("%s is outside the services' range %s", addr, services[0]),
				"choose an address in service-cidr, or remove the key")
		}
	}
	return slices.Concat(pods, services)
}
