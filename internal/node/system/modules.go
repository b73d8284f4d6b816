//go:build linux

package system

import (
	"cmp"
	"context"
	"encoding/json"
	"io/fs"
	"os"
	"slices"
)

// k3sModules are loaded on every node. So is vxlan, if flannel uses it.
var k3sModules = []string{"overlay", "br_netfilter", "nf_conntrack", "veth"}

func (s *Setup) loadModules(ctx context.Context, failed failures) {
	if added := without(s.own.Host.Modules, s.ledger.Modules); len(added) > 0 {
		s.ledger.Modules = append(s.ledger.Modules, added...)
		failed.note("modules", s.save())
	}
	if len(s.own.Host.Sysctl) > 0 {
		// These bring sysctls. Kernel.LoadModules reports one that is missing.
		_, _ = s.run(ctx, "modprobe", append([]string{"--all"}, k3sModules...)...)
	}
	for _, name := range s.own.Host.Modules {
		_, err := s.run(ctx, "modprobe", name)
		failed.note("module "+name, err)
	}
}

// unloadModules unloads those that the config has dropped. One that is in use stays until the next boot.
func (s *Setup) unloadModules(ctx context.Context) error {
	dropped := without(s.ledger.Modules, s.own.Host.Modules)
	if len(dropped) == 0 {
		return nil
	}
	idle := slices.DeleteFunc(without(dropped, k3sModules), func(name string) bool { return s.serves(ctx, name) })
	// One may hold another, so each round frees more.
	for left := len(idle) + 1; len(idle) < left; {
		left = len(idle)
		idle = slices.DeleteFunc(idle, func(name string) bool {
			_, err := s.run(ctx, "rmmod", name)
			return err == nil
		})
	}
	// The system may ask for one of them too.
	_, _ = s.run(ctx, "/lib/systemd/systemd-modules-load") // loadModules reports the config's own
	s.ledger.Modules = without(s.ledger.Modules, dropped)
	return s.save()
}

// serves reports whether a module drives a device or makes a link that is up. The kernel would unload it regardless.
func (s *Setup) serves(ctx context.Context, name string) bool {
	devices, _ := fs.Glob(os.DirFS(s.host.Path("/sys/module/"+name)), "drivers/*/*/driver")
	var links []struct {
		Info struct {
			Kind string `json:"info_kind"`
		} `json:"linkinfo"`
	}
	out, err := s.run(ctx, "ip", "-details", "-json", "link", "show", "up")
	if len(devices) > 0 || err != nil || json.Unmarshal([]byte(out), &links) != nil {
		return true
	}
	moduleOf := map[string]string{"vlan": "8021q", "bond": "bonding", "gre": "ip_gre", "ip6tnl": "ip6_tunnel"}
	for _, link := range links {
		if cmp.Or(moduleOf[link.Info.Kind], link.Info.Kind) == name {
			return true
		}
	}
	return false
}
