//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A node is what servers and agents have in common, checked and resolved.
type node struct {
	host
	cfg    config
	tools  string
	name   string
	ips    []netip.Addr
	labels map[string]string
	taints []taint
}

// data returns a path in the data directory.
func (n *node) data(elem ...string) string {
	return n.path(n.cfg.text("data-dir"), filepath.Join(elem...))
}

func newNode(h host, cfg config) (*node, error) {
	n := &node{host: h, cfg: cfg}
	if !h.native() {
		if err := h.checkCgroups(); err != nil {
			return nil, err
		}
	}
	var err error
	n.labels, err = parseLabels(cfg.list("node-label"))
	if err != nil {
		return nil, err
	}
	n.taints, err = parseTaints(cfg.list("node-taint"))
	if err != nil {
		return nil, err
	}
	if err := checkRegistries(h.path(cfg.text("private-registry"))); err != nil {
		return nil, err
	}
	n.ips, err = nodeAddresses(cfg)
	if err != nil {
		return nil, err
	}
	n.name, err = nodeName(h, cfg)
	if err != nil {
		return nil, err
	}
	n.tools, err = h.findTools()
	if err != nil {
		return nil, err
	}
	return n, n.unpack()
}

// bare reports whether the node has no kubelet.
func (n *node) bare() bool { return n.native() || n.tools == "" }

func nodeName(h host, cfg config) (name string, err error) {
	name = cfg.text("node-name")
	if name == "" {
		name, err = os.Hostname()
		if err != nil {
			return "", err
		}
	}
	if cfg.on("with-node-id") {
		id, err := readOrCreate(h.path("/etc/rancher/node/id"), randomHex(4)+"\n")
		if err != nil {
			return "", err
		}
		name += "-" + id
	}
	return strings.ToLower(name), nil
}

// secret returns a flag such as token, which its -file sibling overrides.
func (n *node) secret(ctx context.Context, name string) (string, error) {
	file := n.cfg.text(name + "-file")
	if file == "" {
		return n.cfg.text(name), nil
	}
	for deadline := time.Now().Add(4 * time.Minute); !exists(n.path(file)); {
		logf("info", "Waiting for file %q to be created", file)
		if time.Now().After(deadline) || !sleep(ctx, 2*time.Second) {
			return "", fmt.Errorf("%s: Timeout while trying to read the file", file)
		}
	}
	data, err := os.ReadFile(n.path(file))
	return strings.TrimSpace(string(data)), err
}

// nodeAddresses takes node-ip, or else the address of flannel-iface, or else
// that of the interface with the default route.
func nodeAddresses(cfg config) ([]netip.Addr, error) {
	var ips []netip.Addr
	for _, text := range cfg.list("node-ip") {
		ip, err := netip.ParseAddr(text)
		if err != nil {
			return nil, fmt.Errorf("invalid node-ip: %w", err)
		}
		ips = append(ips, ip)
	}
	name := cfg.text("flannel-iface")
	if name == "" && len(ips) > 0 {
		return ips, nil
	}
	if name == "" {
		name = defaultInterface()
		if name == "" {
			return nil, errors.New(`no default routes found in "/proc/net/route" or "/proc/net/ipv6_route"`)
		}
	}
	link, err := net.InterfaceByName(name)
	if err != nil {
		return nil, fmt.Errorf("unable to find interface %s: %w", name, err)
	}
	if len(ips) > 0 {
		return ips, nil
	}
	addrs, err := link.Addrs()
	if err != nil {
		return nil, err
	}
	for _, addr := range addrs {
		if p, err := netip.ParsePrefix(addr.String()); err == nil && p.Addr().Is4() && p.Addr().IsGlobalUnicast() {
			return []netip.Addr{p.Addr()}, nil
		}
	}
	return nil, fmt.Errorf("unable to select an IP from default routes: %s has no global address", name)
}

// defaultInterface names the interface of the best IPv4 default route, if any.
func defaultInterface() string {
	table, _ := os.ReadFile("/proc/net/route")
	name, best := "", 0
	for line := range strings.Lines(string(table)) {
		f := strings.Fields(line)
		if len(f) < 8 || f[1] != "00000000" || f[7] != "00000000" {
			continue
		}
		if metric, _ := strconv.Atoi(f[6]); name == "" || metric < best {
			name, best = f[0], metric
		}
	}
	return name
}

// kubeletLabels are the keys under kubernetes.io that a kubelet may set.
var kubeletLabels = strings.Fields(`kubernetes.io/hostname kubernetes.io/os kubernetes.io/arch
	beta.kubernetes.io/os beta.kubernetes.io/arch beta.kubernetes.io/instance-type
	topology.kubernetes.io/zone topology.kubernetes.io/region
	failure-domain.beta.kubernetes.io/zone failure-domain.beta.kubernetes.io/region`)

func parseLabels(items []string) (map[string]string, error) {
	labels := map[string]string{}
	for _, item := range items {
		key, value, ok := strings.Cut(item, "=")
		if !ok {
			return nil, fmt.Errorf("invalid node-label %q: malformed pair, expect string=string", item)
		}
		space, _, qualified := strings.Cut(key, "/")
		under := func(domain string) bool { return qualified && strings.HasSuffix("."+space, "."+domain) }
		exempt := under("node.kubernetes.io") || under("kubelet.kubernetes.io") || slices.Contains(kubeletLabels, key)
		if (under("kubernetes.io") || under("k8s.io")) && !exempt {
			return nil, fmt.Errorf("unknown 'kubernetes.io' or 'k8s.io' labels specified with --node-labels: [%s]", key)
		}
		labels[key] = value
	}
	return labels, nil
}

func parseTaints(items []string) ([]taint, error) {
	var taints []taint
	for _, item := range items {
		pair, effect, _ := strings.Cut(item, ":")
		key, value, _ := strings.Cut(pair, "=")
		if key == "" || !slices.Contains([]string{"NoSchedule", "PreferNoSchedule", "NoExecute"}, effect) {
			return nil, fmt.Errorf("invalid taint spec: %s", item)
		}
		taints = append(taints, taint{Key: key, Value: value, Effect: effect})
	}
	return taints, nil
}
