// Package netconf writes the settings of the four network managers: at build
// time what suits every machine, and at boot the static address of one.
package netconf

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Manager is a program that configures a machine's interfaces.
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

// Reads reports whether a file is among the manager's settings.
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

// IsClusterInterface reports whether name begins with one of Prefixes.
func IsClusterInterface(name string) bool {
	return slices.ContainsFunc(Prefixes, func(p string) bool { return strings.HasPrefix(name, p) })
}

// Detect returns the manager that will run at boot, which is not every one that is installed.
func Detect(tree plan.Tree) Manager {
	if running := enabledManagers(tree); len(running) > 0 {
		return running[0]
	}
	// netplan starts networkd by itself, from a generator.
	netplan := exists(tree, "/usr/sbin/netplan", "/etc/netplan")
	if netplan && unitFile(tree, Networkd.unit()) != "" && !masked(tree, Networkd.unit()) {
		return Networkd
	}
	return None
}

func enabledManagers(tree plan.Tree) []Manager {
	var running []Manager
	for _, m := range managers {
		if enabled(tree, m.unit()) {
			running = append(running, m)
		}
	}
	return running
}

var unitDirs = [...]string{"/etc/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"}

func unitFile(tree plan.Tree, unit string) string {
	for _, dir := range unitDirs {
		if file := path.Join(dir, unit); exists(tree, file) {
			return file
		}
	}
	return ""
}

func masked(tree plan.Tree, unit string) bool {
	target, _ := tree.ReadLink("etc/systemd/system/" + unit)
	return target == "/dev/null"
}

func enabled(tree plan.Tree, unit string) bool {
	if unitFile(tree, unit) == "" || masked(tree, unit) {
		return false
	}
	for _, dir := range unitDirs {
		if len(glob(tree, path.Join(dir, "*.target.wants", unit))) > 0 {
			return true
		}
	}
	return false
}

// exists reports whether any of the paths is there, be it as a symlink.
func exists(tree plan.Tree, paths ...string) bool {
	return slices.ContainsFunc(paths, func(p string) bool {
		_, err := tree.Lstat(p[1:])
		return err == nil
	})
}

func glob(tree plan.Tree, pattern string) []string {
	names, _ := fs.Glob(tree, pattern[1:]) // fails only on a bad pattern
	for i := range names {
		names[i] = "/" + names[i]
	}
	return names
}

// Plan returns the changes for an image whose manager is active. Every
// installed manager is told to leave cluster interfaces alone, in case the user
// switches; the active one also gets wired DHCP and, unless it is nil, wifi.
func Plan(tree plan.Tree, active Manager, network config.Network, wifi *config.WiFi) (changes []plan.Change, warnings []string, err error) {
	if active == None && wifi != nil {
		return nil, nil, noManager("set up Wi-Fi")
	}
	p := &planner{tree: tree, network: network, ignore: union(Prefixes, network.Ignore)}
	for _, m := range managers {
		var through *config.WiFi
		if m == active {
			through = wifi
		}
		switch installed := m == active || unitFile(tree, m.unit()) != ""; {
		case m == Connman && (installed || exists(tree, connmanConf)):
			p.connman(through)
		case m == NetworkManager && (installed || exists(tree, nmDir+"/NetworkManager.conf")):
			p.networkManager(m == active, through)
		case m == Dhcpcd && (installed || exists(tree, dhcpcdConf)):
			p.dhcpcd(through)
		case m == Networkd && installed:
			p.networkd(m == active, through)
		}
	}
	p.radio(active, wifi)
	if running := enabledManagers(tree); active == None {
		p.warn("the base enables none of connman, NetworkManager, dhcpcd and networkd: it must bring up its own network, and static addresses will not work")
	} else if len(running) > 1 {
		p.warn("the base enables both %s and %s, which may fight over an interface; Wi-Fi and static addresses go through %s", running[0], running[1], active)
	}
	if p.err != nil {
		return nil, nil, p.err
	}
	return p.changes, p.warnings, nil
}

// Aside only tells each installed manager to leave cluster interfaces alone, on a machine whose network is its owner's.
func Aside(tree plan.Tree, network config.Network) ([]plan.Change, error) {
	changes, _, err := Plan(tree, None, network, nil)
	return changes, err
}

func noManager(action string) error {
	return hint.With(fmt.Errorf("%s: the base enables none of connman, NetworkManager, dhcpcd and networkd", action),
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
		if exists(p.tree, path) {
			p.changes = append(p.changes, plan.Remove(path, "no longer in the config"))
		}
	}
}

// edit rewrites a file of the base, which may be missing, and keeps its mode and owner.
// The lines that change sees have no BOM and no CR, which the managers would take for text.
func (p *planner) edit(path, why string, change func(lines []string) []string) {
	data, err := p.tree.ReadFile(path[1:])
	if slices.Contains(data, 0) {
		err = hint.With(errors.New("it is UTF-16 or not text"), "save it as UTF-8 in the base")
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		if p.err == nil {
			p.err = fmt.Errorf("edit %s: %w", path, err)
		}
		return
	}
	var lines []string
	text := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(strings.TrimPrefix(string(data), "\ufeff"))
	for line := range strings.Lines(text) {
		lines = append(lines, strings.TrimSuffix(line, "\n"))
	}
	c := plan.Write(path, []byte(strings.Join(change(lines), "\n")+"\n"), why)
	if info, err := p.tree.Stat(path[1:]); err == nil {
		c.Mode = info.Mode().Perm()
		if owned, ok := info.Sys().(plan.Owned); ok {
			c.UID, c.GID = owned.Owner()
		}
	}
	p.changes = append(p.changes, c)
}

// mentions reports whether a file that matches pattern has a line that begins with word.
func (p *planner) mentions(pattern, word string) bool {
	for _, path := range glob(p.tree, pattern) {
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
		if item = strings.TrimSpace(item); item != "" && !slices.Contains(all, item) {
			all = append(all, item)
		}
	}
	return all
}
