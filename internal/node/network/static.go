//go:build linux

package network

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/node/program"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// reloadOwed exists from the first changed file until the manager has been told.
// It need not outlast the boot, because a manager that starts reads its files.
const reloadOwed = paths.RunDir + "/network-reload"

// reloadTimeout is above the 90 s that systemd and NetworkManager wait by themselves.
const reloadTimeout = 2 * time.Minute

// StaticLink picks the interface for node's static address from HardwareLinks: of those that cfg allows, the one
// whose MAC the node is matched by, else the first. With a VLAN it returns the link on that, which need not exist yet.
// It is zero for a node with neither.
func StaticLink(hardware []Link, cfg config.Network, node config.Node) (Link, error) {
	if node.Address == "" && cfg.VLAN == 0 {
		return Link{}, nil
	}
	if cfg.VLAN != 0 {
		cfg.Interface = cmp.Or(cfg.Interface, config.InterfaceWired)
	}
	barred := func(l Link) bool { return !l.is(cfg.Interface) || text.HasPrefix(l.Name, cfg.Ignore...) }
	allowed := slices.DeleteFunc(slices.Clone(hardware), barred)
	if len(allowed) == 0 {
		return Link{}, noLink(cfg.Interface)
	}
	matched := slices.IndexFunc(allowed, func(l Link) bool { return node.Matches(l.MAC.String()) })
	port := allowed[max(0, matched)]
	if cfg.VLAN == 0 {
		return port, nil
	}
	var err error
	if matched < 0 && node.Address == "" && len(allowed) > 1 {
		port, err = cabled(allowed, cfg.VLAN)
	}
	return Link{Name: cfg.VLANLink(), MAC: port.MAC, VLAN: cfg.VLAN, Port: port.Name}, err
}

// ApplyStatic has the network manager set up link, which need not be up, with node's address or
// with DHCP. With a zero link it takes away what an earlier boot set.
// When nothing has changed it writes nothing and runs nothing.
func ApplyStatic(ctx context.Context, root string, run program.Runner,
	manager netconf.Manager, link Link, node config.Node, wifi config.WiFiList,
) error {
	root = filepath.Join("/", root)
	changes, commands, err := PlanStatic(root, os.DirFS(root).(plan.Tree), manager, link, node, wifi)
	if err != nil {
		return err
	}
	owed := filepath.Join(root, reloadOwed)
	for _, c := range changes {
		if err := apply(filepath.Join(root, c.Path), c, owed); err != nil {
			return fmt.Errorf("configure the network manager: %w", err)
		}
	}
	if readText(owed) == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, reloadTimeout)
	defer cancel()
	for _, command := range commands {
		if out, err := run(ctx, command[0], command[1:]...); err != nil {
			return fmt.Errorf("run %s: %w: %s", strings.Join(command, " "), err, bytes.TrimSpace(out))
		}
	}
	return os.Remove(owed)
}

// PlanStatic returns what ApplyStatic would write into a tree, and run.
func PlanStatic(root string, tree plan.Tree, manager netconf.Manager, link Link, node config.Node, wifi config.WiFiList,
) ([]plan.Change, [][]string, error) {
	static, err := staticAddress(root, link, node)
	if err != nil {
		return nil, nil, fmt.Errorf("read the static address of %s: %w", node.Match, err)
	}
	return netconf.Static(tree, manager, static, wifi)
}

func apply(path string, c plan.Change, owed string) error {
	if old, err := os.ReadFile(path); err == nil && c.Op == plan.OpWrite && bytes.Equal(old, c.Data) {
		return nil
	}
	if _, err := atomicfile.Write(owed, []byte(c.Path), 0o644); err != nil {
		return err
	}
	if c.Op == plan.OpRemove {
		return errors.Join(os.Remove(path), atomicfile.SyncDir(filepath.Dir(path)))
	}
	_, err := atomicfile.Write(path, c.Data, c.Mode)
	return err
}

func staticAddress(root string, link Link, node config.Node) (netconf.StaticAddress, error) {
	s := netconf.StaticAddress{Interface: link.Name, MAC: link.MAC, Wireless: link.Wireless}
	s.VLAN, s.Port = link.VLAN, link.Port
	s.DNS = make([]netip.Addr, len(node.DNS))
	if s.MAC == nil {
		s.MAC = currentMAC(root, cmp.Or(link.Port, link.Name))
	}
	// Empty text leaves the zero value.
	errs := []error{s.Address.UnmarshalText([]byte(node.Address)), s.Gateway.UnmarshalText([]byte(node.Gateway))}
	for i, server := range node.DNS {
		errs = append(errs, s.DNS[i].UnmarshalText([]byte(server)))
	}
	return s, errors.Join(errs...)
}
