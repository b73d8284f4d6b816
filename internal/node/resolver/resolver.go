// Package resolver finds name servers that pods can reach. k3s gives pods 8.8.8.8 if the machine's
// resolv.conf names even one that they cannot: a proxy on loopback, or a router's link-local address.
package resolver

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/program"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// File is the resolv.conf that ForPods writes. The kubelet reads it anew for each pod.
const File = paths.RunDir + "/resolv.conf"

// k3sReads are the files from which k3s takes the first that has only usable servers.
var k3sReads = []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"}

// upstreams match where network managers and local resolvers keep the servers behind a proxy.
var upstreams = []string{
	"/run/NetworkManager/no-stub-resolv.conf",
	"/run/dnsmasq/resolv.conf",
	"/run/resolvconf/interface*/*",
	"/run/dhcpcd/hook-state/resolv.conf/*",
	"/run/systemd/netif/state",
	"/etc/dnsmasq.conf",
	"/etc/dnsmasq.d/*",
}

var (
	// The spellings of resolv.conf, networkd and dnsmasq.
	serverLine = regexp.MustCompile(`(?m)^(?:nameserver[ \t]|DNS=|server=)([^#\n]*)`)
	otherLine  = regexp.MustCompile(`(?m)^(?:search|domain|options)[ \t].*`)
)

// ForPods returns File, brought up to date, for k3s's resolv-conf. It returns "" where
// k3s finds the LAN's name servers by itself, and where the machine knows of none.
func ForPods(ctx context.Context, root string, run program.Runner) (string, error) {
	file := filepath.Join(root, File)
	_, err := os.Stat(file)
	inUse := err == nil
	if !inUse && slices.ContainsFunc(k3sReads, func(name string) bool {
		all := servers(read(root, name))
		return len(all) > 0 && !slices.ContainsFunc(all, unreachable)
	}) {
		return "", nil
	}
	text := find(ctx, root, run)
	switch {
	case text == "" && inUse: // the last ones serve until a lease is back
		return File, nil
	case text == "":
		return "", nil
	}
	if _, err := atomicfile.Write(file, []byte(text), 0o644); err != nil {
		return "", fmt.Errorf("write the pods' name servers: %w", err)
	}
	return File, nil
}

func find(ctx context.Context, root string, run program.Runner) string {
	for _, pattern := range slices.Concat(k3sReads, upstreams) {
		if text := forPods(read(root, pattern)); text != "" {
			return text
		}
	}
	if _, err := os.Stat(filepath.Join(root, "/var/lib/connman")); err != nil {
		return ""
	}
	return forPods(askConnman(ctx, run))
}

// read joins the files that match. One that cannot be read names no server.
func read(root, pattern string) string {
	var text strings.Builder
	names, _ := filepath.Glob(filepath.Join(root, pattern))
	for _, name := range names {
		data, _ := os.ReadFile(name)
		fmt.Fprintf(&text, "%s\n", data)
	}
	return text.String()
}

func servers(text string) (all []netip.Addr) {
	for _, match := range serverLine.FindAllStringSubmatch(text, -1) {
		for word := range strings.FieldsSeq(match[1]) {
			if server, err := netip.ParseAddr(word); err == nil && !slices.Contains(all, server) {
				all = append(all, server)
			}
		}
	}
	return all
}

func unreachable(server netip.Addr) bool { return !server.IsGlobalUnicast() }

// forPods returns text as a resolv.conf with only the servers that pods can reach, or "" if it has none.
func forPods(text string) string {
	var lines []string
	for _, server := range slices.DeleteFunc(servers(text), unreachable) {
		lines = append(lines, "nameserver "+server.String())
	}
	if lines == nil {
		return ""
	}
	return strings.Join(append(lines, otherLine.FindAllString(text, -1)...), "\n") + "\n"
}

// askConnman returns a resolv.conf for the connected services. With its proxy on, connman writes none.
func askConnman(ctx context.Context, run program.Runner) string {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	out, err := run(ctx, "busctl", "--json=short", "--auto-start=no",
		"call", "net.connman", "/", "net.connman.Manager", "GetServices")
	// The one value returned is a list of pairs: a service's path, and its properties.
	var reply struct{ Data [1][][2]json.RawMessage }
	if err != nil || json.Unmarshal(out, &reply) != nil {
		return ""
	}
	var addresses, domains []string
	for _, service := range reply.Data[0] {
		var properties struct{ Nameservers, Domains struct{ Data []string } }
		if json.Unmarshal(service[1], &properties) == nil {
			addresses = append(addresses, properties.Nameservers.Data...)
			domains = append(domains, properties.Domains.Data...)
		}
	}
	text := "nameserver " + strings.Join(addresses, " ") + "\n"
	if len(domains) > 0 {
		text += "search " + strings.Join(domains, " ") + "\n"
	}
	return text
}
