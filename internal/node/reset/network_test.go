//go:build linux

package reset

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

func linkNames(m *machine) (names []string) {
	links, err := netlink.LinkList()
	m.must(err)
	for _, link := range links {
		names = append(names, link.Attrs().Name)
	}
	return slices.Sorted(slices.Values(names))
}

func TestLifecycleResetDeletesOnlyK3sInterfaces(t *testing.T) {
	m := newMachine(t)
	add := func(link netlink.Link) int {
		m.must(netlink.LinkAdd(link))
		t.Cleanup(func() { _ = netlink.LinkDel(link) })
		return link.Attrs().Index
	}
	on := func(name string, bridge int) netlink.LinkAttrs {
		return netlink.LinkAttrs{Name: name, MasterIndex: bridge}
	}
	docker := add(&netlink.Bridge{LinkAttrs: on("docker0", 0)})
	add(&netlink.Veth{LinkAttrs: on("veth1", docker), PeerName: "tailscale0"})
	add(&netlink.Bridge{LinkAttrs: on("cni-podman0", 0)})
	uplink := &netlink.Vxlan{LinkAttrs: on("uplink", 0), VxlanId: 7}
	add(uplink)
	want := linkNames(m)

	pods := add(&netlink.Bridge{LinkAttrs: on("cni0", 0)})
	m.must(netlink.LinkSetMasterByIndex(uplink, pods))
	add(&netlink.Veth{LinkAttrs: on("veth2", pods), PeerName: "pod"})
	add(&netlink.Vxlan{LinkAttrs: on("flannel.1", 0), VxlanId: 1})
	p, err := m.Plan(t.Context(), Options{})
	if err != nil || !slices.Contains(p.Goes, "network interfaces: cni0, flannel.1, the pods' (1)") {
		t.Errorf("%v\n%s", err, p)
	}
	for n := 0; m.interrupt(Options{}, n); n++ {
		if names := linkNames(m); slices.Contains(names, "veth2") && !slices.Contains(names, "cni0") {
			t.Fatal("a pod's link has outlived the bridge that marks it")
		}
	}
	if got := linkNames(m); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

const foreignRules = `*filter
:FORWARD DROP [0:0]
:DOCKER-USER - [0:0]
:ts-input - [0:0]
-A INPUT -j ts-input
-A INPUT -p tcp --dport 22 -m comment --comment "not -j KUBE-FIREWALL, \"nor\" flannel" -j ACCEPT
-A INPUT -m comment --comment -j -m comment --comment KUBE-FIREWALL
-A FORWARD -i cni0 -j DOCKER-USER
-A DOCKER-USER -j RETURN
COMMIT
*nat
:DOCKER - [0:0]
-A PREROUTING -j DOCKER
COMMIT
`

const podmanRules = `*nat
:CNI-HOSTPORT-DNAT - [0:0]
:CNI-DN-podman - [0:0]
-A PREROUTING -j CNI-HOSTPORT-DNAT
-A CNI-HOSTPORT-DNAT -m comment --comment "dnat name: \"podman\" id: \"2\"" -j CNI-DN-podman
COMMIT
`

const k3sRules = `*filter
:KUBE-FIREWALL - [0:0]
:KUBE-ROUTER-INPUT - [0:0]
:KUBE-POD-FW-1 - [0:0]
:FLANNEL-FWD - [0:0]
-I INPUT -j KUBE-FIREWALL
-A INPUT -j KUBE-FIREWALL
-I INPUT -m comment --comment "kube-router netpol - 4IA2" -j KUBE-ROUTER-INPUT
-A INPUT -m comment --comment "KUBE-ROUTER rule to explicitly ACCEPT traffic" -m mark --mark 0x20000/0x20000 -j ACCEPT
-A FORWARD -m comment --comment "flanneld forward" -j FLANNEL-FWD
-A DOCKER-USER -g KUBE-FIREWALL
-A KUBE-ROUTER-INPUT -j KUBE-POD-FW-1
-A KUBE-POD-FW-1 -j DOCKER-USER
COMMIT
*nat
:KUBE-SERVICES - [0:0]
:CNI-DN-1 - [0:0]
-I PREROUTING -m comment --comment "kubernetes \"service\" portals" -j KUBE-SERVICES
-A POSTROUTING -m comment --comment "flanneld masq" -j MASQUERADE
-A CNI-HOSTPORT-DNAT -m comment --comment "dnat name: \"cbr0\" id: \"1\"" -j CNI-DN-1
COMMIT
`

const hostPortRules = `*nat
:CNI-HOSTPORT-DNAT - [0:0]
-A PREROUTING -j CNI-HOSTPORT-DNAT
COMMIT
`

const noRules = "*filter\n:FORWARD ACCEPT [0:0]\nCOMMIT\n*nat\nCOMMIT\n"

// eachFirewall runs a command of both families in both backends.
func (m *machine) eachFirewall(command string, args ...string) (out string) {
	m.Helper()
	for _, backend := range backends {
		for _, family := range []string{"iptables-", "ip6tables-"} {
			line := append([]string{family + command}, args...)
			text, err := m.run(context.Background(), labtest.Tool(m, backend), line...)
			m.must(err)
			out += string(text)
		}
	}
	return out
}

func (m *machine) load(rules string, flags ...string) {
	m.Helper()
	m.put("/tmp/rules", rules)
	m.eachFirewall("restore", append(flags, m.path("/tmp/rules"))...)
}

func (m *machine) firewall() string {
	return regexp.MustCompile(`(?m)^#.*\n|\[\d+:\d+\]`).ReplaceAllString(m.eachFirewall("save"), "")
}

// withFirewall returns a machine that has k3s's rules among others, and the firewall as it is without them.
func withFirewall(t *testing.T, others, k3s string) (m *machine, want string) {
	m = newMachine(t)
	m.load(foreignRules)
	t.Cleanup(func() { m.load(noRules) })
	m.load(others, "--noflush")
	want = m.firewall()
	m.load(k3s+k3sRules, "--noflush")
	return m, want
}

func useSystemIptables(t *testing.T) {
	systemDirs = []string{filepath.Dir(labtest.Tool(t, backends[0]))}
	t.Cleanup(func() { systemDirs = nil })
}

func (m *machine) firewallIs(want string) {
	m.Helper()
	if got := m.firewall(); got != want {
		m.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestLifecycleResetRemovesOnlyK3sFirewallRules(t *testing.T) {
	t.Run("with the system's iptables", func(t *testing.T) {
		m, want := withFirewall(t, "", hostPortRules)
		useSystemIptables(t)
		before := m.firewall()
		p, err := m.Plan(t.Context(), Options{})
		if err != nil || !strings.Contains(p.String(), "firewall chains (28)") {
			t.Errorf("%v\n%s", err, p)
		}
		m.firewallIs(before)
		m.reset(Options{})
		m.firewallIs(want)
	})
	t.Run("beside another user of CNI", func(t *testing.T) {
		m, want := withFirewall(t, podmanRules, "")
		useSystemIptables(t)
		m.reset(Options{})
		m.firewallIs(want)
	})
	t.Run("with k3s's iptables, and interruptions", func(t *testing.T) {
		m, want := withFirewall(t, "", hostPortRules)
		for _, backend := range backends {
			m.link(k3sDir+"/data/0a1b/bin/aux/"+backend, labtest.Tool(t, backend))
		}
		for n := 0; m.interrupt(Options{}, n); n++ {
			m.safeToBoot(Options{})
		}
		m.firewallIs(want)
		m.wasReset(Options{})
	})
	t.Run("with no iptables", func(t *testing.T) {
		m, _ := withFirewall(t, "", hostPortRules)
		before := m.firewall()
		m.reset(Options{})
		m.firewallIs(before)
	})
}

func TestAFailingIptablesStopsTheReset(t *testing.T) {
	for _, command := range []string{"-save", "-restore"} {
		t.Run(command, func(t *testing.T) {
			m, want := withFirewall(t, "", hostPortRules)
			useSystemIptables(t)
			m.Machine.Run = func(ctx context.Context, name string, args ...string) ([]byte, error) {
				if strings.HasSuffix(args[0], command) {
					return nil, os.ErrPermission
				}
				return m.run(ctx, name, args...)
			}
			if err := m.Apply(t.Context(), Options{}); !errors.Is(err, os.ErrPermission) || hint.Next(err) == "" {
				t.Errorf("got %v, next %q", err, hint.Next(err))
			}
			m.intact(memberFile)
			m.Machine.Run = m.run
			m.reset(Options{})
			m.firewallIs(want)
			m.wasReset(Options{})
		})
	}
}

// Whatever iptables-save prints, only k3s's chains are emptied, and only rules that were there are deleted.
func FuzzUndoScript(f *testing.F) {
	f.Add("*nat\n:DOCKER - [0:0]\n:KUBE-SERVICES - [0:0]\n:CNI-1 - [0:0]\n-A OUTPUT -j KUBE-SERVICES\n" +
		`-A POSTROUTING -m comment --comment "name: \"podman\" id: -j KUBE-X" -j CNI-1` + "\nCOMMIT\n")
	f.Fuzz(func(t *testing.T, saved string) {
		script, _ := undoScript(saved)
		for line := range strings.SplitSeq(script, "\n") {
			if spec, ok := strings.CutPrefix(line, "-D "); ok && !strings.Contains(saved, "-A "+spec) ||
				!ok && !ownLine.MatchString(line) {
				t.Errorf("the script has %q", line)
			}
		}
	})
}

var ownLine = regexp.MustCompile(`^((:|-X )(KUBE|FLANNEL|CNI)-|\*|COMMIT$|$)`)
