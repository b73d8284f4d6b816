//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/node/addons"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/network"
	"github.com/prole-image/prole-image/internal/node/trial"
	"github.com/prole-image/prole-image/internal/provision"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

// change is what a revision means for this node.
type change struct {
	protocol.Preview
	writes  []plan.Change
	journal trial.Journal
}

// planChange changes nothing.
func (n *node) planChange(ctx context.Context, digest revision.Digest, r revision.Revision) (c change, err error) {
	store := n.store.Revisions()
	if c.Lacks = store.Lacks(r.Needs(n.manifest.Arch, n.isServer())...); len(c.Lacks) > 0 {
		return c, nil
	}
	spec, err := n.specOf(r)
	if err != nil {
		return c, err
	}
	if err := n.disks.MountBoot(ctx, n.manifest.Boot.Dir); err != nil {
		return c, err
	}
	result, err := provision.Plan(livefs.Tree(n.Root), spec)
	if err != nil {
		return c, err
	}
	ids, err := n.hardwareIDs()
	next, own := result.Manifest, entryOf(result.Manifest, ids)
	if err := cmp.Or(err, n.refuseChange(spec.Config, next, own)); err != nil {
		return c, err
	}
	c.writes, c.Files, c.Warnings = result.Changes, livefs.Show(n.Root, result.Changes), result.Warnings
	if len(next.Registries.Mirrors)+len(next.Registries.Configs) > 0 && n.k3s.HasOwnRegistries() {
		c.Warnings = append(c.Warnings, "the config's registries take the place of the node's own file, which is kept as "+k3s.KeptRegistries)
	}
	if err := n.findMounts(ctx, result, own); err != nil {
		return c, err
	}
	c.journal.RevisionRef = protocol.RevisionRef{Number: r.Number, Digest: digest}
	if n.isServer() {
		if err := n.planCluster(ctx, &c, next, store.Path(r.Addons)); err != nil {
			return c, err
		}
	}
	err = cmp.Or(n.planRestarts(&c, next, own), n.planBoot(&c, next.Boot))
	return c, err
}

func (n *node) specOf(r revision.Revision) (s provision.Spec, err error) {
	store := n.store.Revisions()
	s = provision.Spec{Target: provision.Running, Node: *n.manifest}
	s.Node.AgentsOnly = r.AgentsOnly && s.Node.Role.MayServe()
	if s.Config, err = r.Config.Open(func(digest string) string { return store.Path(revision.Digest(digest)) }); err != nil {
		return s, err
	}
	if !n.isServer() {
		s.Config = manifest.ForRole(s.Config, s.Node.Role) // a revision of the first release has the servers' settings
	}
	if binary := r.Binaries[n.manifest.Arch]; binary != "" {
		s.Payload = append(s.Payload, plan.Change{Op: plan.OpWrite, Path: paths.NodeBinary, Source: store.Path(binary), Mode: 0o755})
	}
	if n.isServer() && r.Addons != "" {
		s.Payload = append(s.Payload, plan.Change{Op: plan.OpWrite, Path: addonfile.Path, Source: store.Path(r.Addons), Mode: 0o600, Secret: true})
	} else if r.Addons == "" {
		s.Payload = append(s.Payload, plan.Remove(addonfile.Path, ""))
	}
	// A new static address is set at the next start, as at any other.
	if n.own.Address != "" {
		s.Keep = func(tree plan.Tree) ([]plan.Change, error) {
			hardware, err := network.HardwareLinks(n.Root)
			link, linkErr := n.staticLink(hardware)
			if err := cmp.Or(err, linkErr); err != nil {
				return nil, err
			}
			changes, _, err := network.PlanStatic(n.Root, tree, netconf.Manager(n.manifest.NetworkManager), link, n.own, s.Config.WiFi)
			return changes, err
		}
	}
	s.Board, err = boards.Lookup(n.manifest.Board)
	return s, err
}

const reflash = "remove the node, copy off any volumes that are on its boot disk, and flash that"

// refuseChange names a setting that cannot change on this node while it is a member.
func (n *node) refuseChange(cfg *config.Config, next *manifest.Manifest, own config.Node) error {
	address, _ := netip.ParsePrefix(own.Address) // zero if there is none
	was, is := storageOf(n.manifest, n.own).Data, storageOf(next, own).Data
	switch {
	case cfg.External != nil:
		return errors.New("external is for machines that are in no cluster of ours")
	case (cfg.Tailscale != nil) != n.usesTailnet() || n.usesTailnet() && cfg.Tailscale.ControlURL != n.manifest.Tailscale.ControlURL:
		return errors.New("a cluster cannot move onto a tailnet, off it or to another, since every address would change")
	case own.Name != n.own.Name && own.Name != "" && own.Name != n.name:
		return fmt.Errorf("a Node cannot be renamed to %s; "+reflash, own.Name)
	case own.Role != n.own.Role && own.Role != "" && own.Role != n.cred.Role:
		return fmt.Errorf("a member cannot change its role to %s; "+reflash, own.Role)
	case n.usesEtcd() && !n.usesTailnet() && address.IsValid() && address.Addr() != n.member.Address:
		return fmt.Errorf("etcd knows this server as %s, so it cannot move to %s; "+reflash, n.member.Address, address.Addr())
	case is != was && n.manifest.Adopted() == nil:
		return fmt.Errorf("storage.data cannot change from %s to %s, since that disk is the node; "+reflash, was, is)
	}
	return nil
}

// findMounts refuses settings under which the node would stop its pods to wait for a disk.
func (n *node) findMounts(ctx context.Context, planned provision.Result, own config.Node) error {
	if slices.ContainsFunc(planned.Changes, func(c plan.Change) bool {
		return c.Why == provision.WhyFiles && (c.Path == "/etc/fstab" || strings.HasSuffix(c.Path, ".mount"))
	}) {
		return nil // the config brings its own
	}
	return n.Storage(storageOf(planned.Manifest, own), "", planned.Manifest.InPlace).FindRequired(ctx)
}

// planCluster works out the settings that all servers will share.
func (n *node) planCluster(ctx context.Context, c *change, next *manifest.Manifest, addonsFile string) error {
	was := n.member.Settings
	is := protocol.Settings{Servers: next.Servers, Join: next.Join, K3s: k3s.Shared(next.K3s.Server), Adopted: was.Adopted}
	if was.Adopted {
		is.K3s = k3s.Merge(was.K3s, is.K3s)
	}
	for _, key := range slices.Sorted(maps.Keys(k3s.Merge(was.K3s, is.K3s))) {
		before, after := was.K3s[key].Items, is.K3s[key].Items
		switch {
		case slices.Equal(before, after):
		case key == "tls-san", key == "disable" && slices.Contains(before, "servicelb") == slices.Contains(after, "servicelb"):
			c.Cluster = append(c.Cluster, fmt.Sprintf("%s: from %q to %q", key, before, after))
		default:
			return fmt.Errorf("k3s's %s is %q in this cluster, and cannot become %q: pods and the other servers depend on it", key, before, after)
		}
	}
	if is.Join != was.Join {
		c.Cluster = append(c.Cluster, fmt.Sprintf("join: from %s to %s", was.Join, is.Join))
	}
	if is.Servers < was.Servers {
		return fmt.Errorf("servers cannot fall from %d to %d; `prole-image remove` takes a server out, and leaves its seat empty", was.Servers, is.Servers)
	} else if is.Servers > was.Servers {
		c.Cluster = append(c.Cluster, fmt.Sprintf("servers: from %d to %d, with the next machines that join", was.Servers, is.Servers))
	}
	if was.Servers == 1 && is.Servers > 1 {
		c.Disrupts = true
		c.Irreversible = append(c.Irreversible, "the move of the datastore from SQLite to etcd; run `prole-image backup` first")
	}
	c.journal.Settings = is
	if n.health.desk == nil {
		return nil
	}
	changes, err := addons.Changes(ctx, n.health.desk.Client, addonsFile)
	c.Cluster = append(c.Cluster, changes...)
	return err
}

// planRestarts finds what must read its files again.
func (n *node) planRestarts(c *change, next *manifest.Manifest, own config.Node) error {
	j, manager := &c.journal, netconf.Manager(next.NetworkManager)
	changes := func(reads func(file string) bool) bool {
		return slices.ContainsFunc(c.Files, func(f protocol.FileChange) bool { return reads(f.Path) })
	}
	under := func(prefixes ...string) func(string) bool {
		return func(file string) bool {
			return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(file, prefix) })
		}
	}
	restart := func(name string, command ...string) {
		c.Restarts, j.Commands = append(c.Restarts, name), append(j.Commands, command)
	}
	if changes(under("/etc/systemd/")) {
		j.Commands = append(j.Commands, []string{"systemctl", "daemon-reload"})
	}
	if changes(under("/etc/ssh/")) {
		restart("sshd", "systemctl", "try-reload-or-restart", "ssh.service")
	}
	moves := own.Address != n.own.Address || own.Gateway != n.own.Gateway || !slices.Equal(own.DNS, n.own.DNS)
	if changes(manager.Reads) {
		restart(string(manager), manager.Restart()...)
	} else if moves {
		c.Restarts = append(c.Restarts, string(manager))
	}
	j.NewBinary = changes(under(paths.NodeBinary))
	j.RestartK3s = changes(under("/etc/rancher/", "/etc/systemd/system/k3s", "/etc/default/k3s", "/etc/prole/registries/"))
	digest, err := n.k3s.Digest(n.k3sConfig(next, own, j.Settings.K3s))
	relinks := *cmp.Or(own.Network, &next.Network)
	if j.RestartK3s || digest != n.digest || moves || relinks.Interface != n.networkConfig().Interface || c.Disrupts {
		c.Restarts, c.Disrupts = append(c.Restarts, "k3s"), true
	}
	// Nothing is unmounted under running pods.
	mounts := storageOf(next, own).Mounts
	// A mount that fails stops k3s, and a manager that restarts may take the link down.
	c.Disrupts = c.Disrupts || !slices.Equal(mounts, storageOf(n.manifest, n.own).Mounts) || changes(manager.Reads)
	// The pods are stopped while a new data directory is moved.
	c.Disrupts = c.Disrupts || !slices.Equal(storageOf(next, own).Paths, storageOf(n.manifest, n.own).Paths)
	j.Reboot = changes(netconf.ReadAtBoot) || slices.ContainsFunc(storageOf(n.manifest, n.own).Mounts, func(m config.Mount) bool { return !slices.Contains(mounts, m) })
	return err
}

// planBoot has new kernel arguments tried for one boot, where the boot loader can.
func (n *node) planBoot(c *change, boot manifest.Boot) error {
	var files, others []plan.Change
	for _, write := range c.writes {
		if trial.IsBootFile(boot, write.Path) {
			files = append(files, write)
		} else {
			others = append(others, write)
		}
	}
	if len(files) > 0 {
		now, later, err := trial.At(n.Root).OneBoot(boot, files)
		if err != nil {
			return err
		}
		if c.journal.Reboot = true; now == nil {
			c.Irreversible = append(c.Irreversible, "kernel arguments with which it does not boot, as its boot loader cannot try them once")
		} else {
			c.writes, c.journal.Later, c.journal.OneBoot = append(others, now...), later, true
		}
	}
	c.Reboot, c.Disrupts = c.journal.Reboot, c.Disrupts || c.journal.Reboot
	return nil
}
