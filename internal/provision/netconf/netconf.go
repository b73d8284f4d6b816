// Package netconf writes the settings of the four network managers: at build
// time what suits every machine, and at boot the static address and the VLAN of one.
package netconf

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

type Manager string

// The managers. Networkd includes netplan, which only writes its files.
const (
	None           Manager = ""
	Connman        Manager = "connman"
	NetworkManager Manager = "networkmanager"
	Dhcpcd         Manager = "dhcpcd"
	Networkd       Manager = "networkd"
)

// managers is in order of precedence. networkd is last because it is often
// enabled beside another, with nothing to do.
var managers = [...]Manager{Connman, NetworkManager, Dhcpcd, Networkd}

// Restart is the command that makes the manager read all its files again.
func (m Manager) Restart() []string { return []string{"systemctl", "try-restart", m.unit()} }

func (m Manager) Reads(file string) bool {
	dirs := map[Manager][]string{
		Connman: {"/etc/connman/", "/var/lib/connman/"}, NetworkManager: {nmDir + "/", "/var/lib/NetworkManager/"},
		Dhcpcd: {dhcpcdConf}, Networkd: {"/etc/systemd/network"},
	}
	return slices.ContainsFunc(dirs[m], func(dir string) bool { return strings.HasPrefix(file, dir) })
}

// ReadAtBoot reports whether a file of Wi-Fi's takes effect only in a boot.
func ReadAtBoot(file string) bool {
	return slices.Contains([]string{radioOptions, supplicantConf, supplicantUnit, supplicantRule}, file)
}

func (m Manager) unit() string {
	switch m {
	case NetworkManager:
		return "NetworkManager.service"
	case Networkd:
		return "systemd-networkd.service"
	}
	return string(m) + ".service"
}

// Prefixes begin the names of interfaces that the cluster, its add-ons or
// other container tools make.
var Prefixes = []string{
	"cni", "flannel", "veth", "kube-", "nodelocaldns", "vip-", "tailscale", "prole0",
	"cali", "tunl", "vxlan.calico", "vxlan-v6.calico", "wireguard.cali", "wg-v6.cali", "bpfin.cali", "bpfout.cali",
	"cilium_", "lxc", "docker", "br-", "virbr",
}

func IsClusterInterface(name string) bool {
	return slices.ContainsFunc(Prefixes, func(p string) bool { return strings.HasPrefix(name, p) })
}

// Detect returns the manager that will run at boot, which is not every one that is installed.
func Detect(tree plan.Tree) Manager {
	if running := enabledManagers(tree); len(running) > 0 {
		return running[0]
	}
	// netplan starts networkd by itself, from a generator.
	netplan := draft.Exists(tree, "/usr/sbin/netplan", "/etc/netplan")
	if netplan && unitFile(tree, Networkd.unit()) != "" && !masked(tree, Networkd.unit()) {
		return Networkd
	}
	return None
}

func enabledManagers(tree plan.Tree) []Manager {
	return slices.DeleteFunc(slices.Clone(managers[:]), func(m Manager) bool { return !enabled(tree, m.unit()) })
}

var unitDirs = [...]string{"/etc/systemd/system/", "/usr/lib/systemd/system/", "/lib/systemd/system/"}

func unitFile(tree plan.Tree, unit string) string {
	return draft.First(tree, unitDirs[0]+unit, unitDirs[1]+unit, unitDirs[2]+unit)
}

func masked(tree plan.Tree, unit string) bool {
	target, _ := tree.ReadLink("etc/systemd/system/" + unit)
	return target == "/dev/null"
}

func enabled(tree plan.Tree, unit string) bool {
	wants := func(dir string) bool { return draft.Glob(tree, dir+"*.target.wants/"+unit) != nil }
	return unitFile(tree, unit) != "" && !masked(tree, unit) && slices.ContainsFunc(unitDirs[:], wants)
}

// Plan returns the changes for an image whose manager is active. Every
// installed manager is told to leave cluster interfaces alone, in case the user
// switches; the active one also gets wired DHCP and, unless it is nil, wifi.
func Plan(tree plan.Tree, active Manager, network config.Network, wifi config.WiFiList,
) (changes []plan.Change, warnings []string, err error) {
	if active == None && wifi != nil {
		return nil, nil, noManager("set up Wi-Fi")
	}
	p := &planner{tree: tree, network: network, ignore: union(Prefixes, network.Ignore)}
	for _, m := range managers {
		var through config.WiFiList
		if m == active {
			through = wifi
		}
		switch installed := m == active || unitFile(tree, m.unit()) != ""; {
		case m == Connman && (installed || draft.Exists(tree, connmanConf)):
			p.connman(through)
		case m == NetworkManager && (installed || draft.Exists(tree, nmDir+"/NetworkManager.conf")):
			p.networkManager(m == active, through)
		case m == Dhcpcd && (installed || draft.Exists(tree, dhcpcdConf)):
			p.dhcpcd(through)
		case m == Networkd && installed:
			p.networkd(m == active, through)
		}
	}
	p.radio(active, wifi)
	if running := enabledManagers(tree); active == None {
		p.warn(noneEnabled + ": it must bring up its own network, and static addresses and VLANs will not work")
	} else if len(running) > 1 {
		p.warn("the base enables both %s and %s, which may fight over an interface; "+
			"Wi-Fi and static addresses go through %s", running[0], running[1], active)
	}
	return p.changes, p.warnings, p.err
}

const noneEnabled = "the base enables none of connman, NetworkManager, dhcpcd and networkd"

func noManager(action string) error {
	return hint.With(fmt.Errorf("%s: %s", action, noneEnabled),
		"use a base with one of them, or take the setting out of the config and configure the base's own network")
}

const ourHeader = "# Written by prole-image.\n"

// planner gathers changes. It keeps the first error, so that its callers read as lists.
type planner struct {
	tree     plan.Tree
	network  config.Network
	ignore   []string
	changes  []plan.Change
	warnings []string
	err      error
}

func (p *planner) warn(format string, args ...any) {
	p.warnings = append(p.warnings, fmt.Sprintf(format, args...))
}

func (p *planner) write(path, text, why string) {
	p.changes = append(p.changes, plan.Write(path, []byte(ourHeader+text), why))
}

func (p *planner) writeSecret(path, text, why string) {
	p.changes = append(p.changes, plan.WriteSecret(path, []byte(ourHeader+text), why))
}

// drop removes files of ours that an earlier build or boot left.
func (p *planner) drop(paths ...string) {
	for _, path := range paths {
		if draft.Exists(p.tree, path) {
			p.changes = append(p.changes, plan.Remove(path, "no longer in the config"))
		}
	}
}

// edit rewrites a file of the base, which may be missing, and keeps its mode and owner.
// The lines that change sees have no BOM and no CR, which the managers would take for text.
func (p *planner) edit(path, why string, change func(lines []string) []string) {
	text, err := draft.ReadText(p.tree, path)
	p.err = cmp.Or(p.err, err)
	var lines []string
	for line := range strings.Lines(text) {
		lines = append(lines, strings.TrimSuffix(line, "\n"))
	}
	p.changes = append(p.changes, draft.Rewrite(p.tree, path, []byte(strings.Join(change(lines), "\n")+"\n"), why))
}

// mentions reports whether a file that matches pattern has a line that begins with word.
func (p *planner) mentions(pattern, word string) bool {
	for _, path := range draft.Glob(p.tree, pattern) {
		data, _ := p.tree.ReadFile(path[1:]) // an unreadable file configures nothing
		for line := range strings.Lines(string(data)) {
			if strings.HasPrefix(strings.TrimSpace(line), word) {
				return true
			}
		}
	}
	return false
}

// globs writes each ignored prefix as a pattern, after lead.
func (p *planner) globs(lead, separator string) string {
	return lead + strings.Join(p.ignore, "*"+separator+lead) + "*"
}

// union joins lists in order, without repeats or empty items.
func union(lists ...[]string) []string {
	var all []string
	for _, item := range slices.Concat(lists...) {
		if item := strings.TrimSpace(item); item != "" && !slices.Contains(all, item) {
			all = append(all, item)
		}
	}
	return all
}
