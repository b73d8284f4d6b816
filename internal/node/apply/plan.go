//go:build linux

package apply

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/node/addons"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/network"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/system"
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

// planner changes nothing.
type planner struct{ *service.K3s }

func (p planner) plan(ctx context.Context, digest revision.Digest, r revision.Revision) (c change, err error) {
	h, store := p.Host, p.State.Store.Revisions()
	spec, err := p.specOf(r)
	if err != nil {
		return c, err
	}
	needs, err := p.needs(r)
	if err != nil {
		return c, err
	}
	if c.Lacks = store.Lacks(needs...); len(c.Lacks) > 0 {
		return c, nil
	}
	result, err := p.planFiles(ctx, spec)
	if err != nil {
		return c, err
	}
	next, entry := result.Manifest, p.Machine.EntryIn(result.Manifest)
	if err := p.refuse(spec.Config, next, entry); err != nil {
		return c, err
	}
	c.writes, c.Files, c.Warnings = result.Changes, livefs.Show(h.Root, result.Changes), result.Warnings
	if len(next.Registries.Mirrors)+len(next.Registries.Configs) > 0 && p.Files.HasOwnRegistries() {
		c.Warnings = append(c.Warnings,
			"the config's registries take the place of the node's own file, which is kept as "+k3s.KeptRegistries)
	}
	findMounts := func(ctx context.Context) error { return system.FindMounts(ctx, h, result, entry) }
	if err := p.Loop.Await(ctx, "looking for mounts", planTimeout, findMounts); err != nil {
		return c, err
	}
	c.journal.RevisionRef = protocol.RevisionRef{Number: r.Number, Digest: digest}
	if p.State.IsServer() {
		if err := p.planCluster(ctx, &c, next, store.Path(r.Addons)); err != nil {
			return c, err
		}
	}
	err = cmp.Or(p.planRestarts(&c, next, entry), p.planBoot(&c, next.Boot))
	return c, err
}

// needs spares an agent the files of other boards and of other nodes.
func (p planner) needs(r revision.Revision) ([]revision.Digest, error) {
	own := p.State.Manifest
	if !p.State.IsServer() {
		cfg, err := r.Open()
		if err != nil {
			return nil, err
		}
		r.Files = nil
		for _, f := range cfg.ForBoard(own.Board).ForMachine(p.entryIn(cfg)).Files {
			r.Files = append(r.Files, revision.Digest(f.Source))
		}
	}
	return r.Needs(own.Arch, p.State.IsServer()), nil
}

func (p planner) entryIn(cfg *config.Config) config.Node {
	return p.Machine.EntryIn(&manifest.Manifest{Nodes: cfg.Nodes, InPlace: p.State.Manifest.InPlace})
}

func (p planner) planFiles(ctx context.Context, spec provision.Spec) (result provision.Result, _ error) {
	disks := p.Machine.Disks()
	err := p.Loop.Await(ctx, "planning a change", planTimeout, func(ctx context.Context) (err error) {
		if err := disks.MountBoot(ctx, spec.Node.Boot.Dir); err != nil {
			return err
		}
		result, err = provision.Plan(livefs.Tree(p.Host.Root), spec)
		return err
	})
	return result, err
}

func (p planner) specOf(r revision.Revision) (s provision.Spec, err error) {
	own, store, server := p.State.Manifest, p.State.Store.Revisions(), p.State.IsServer()
	cfg, err := r.Config.Open(func(digest string) string { return store.Path(revision.Digest(digest)) })
	if err != nil {
		return s, err
	}
	if !server {
		cfg = manifest.ForRole(cfg, own.Role) // a revision of the first release has the servers' settings
	}
	if s, err = p.specFor(cfg); err != nil {
		return s, err
	}
	s.Node.AgentsOnly = r.AgentsOnly && own.Role.MayServe()
	s.Payload = []plan.Change{plan.Remove(provision.ImageConfig, "")}
	if binary := r.Binaries[own.Arch]; binary != "" {
		s.Payload = append(s.Payload,
			plan.Change{Op: plan.OpWrite, Path: paths.NodeBinary, Source: store.Path(binary), Mode: 0o755})
	}
	if r.Addons == "" {
		s.Payload = append(s.Payload, plan.Remove(addonfile.Path, ""))
	} else if server {
		s.Payload = append(s.Payload, plan.Change{
			Op: plan.OpWrite, Path: addonfile.Path, Source: store.Path(r.Addons), Mode: 0o600, Secret: true,
		})
	}
	return s, nil
}

func (p planner) specFor(cfg *config.Config) (s provision.Spec, err error) {
	own := p.State.Manifest
	s = provision.Spec{Target: provision.Running, Config: cfg, Node: *own, Entry: p.entryIn(cfg)}
	// A new static address or VLAN is set at the next start, as at any other.
	entry, wifi := p.Machine.Entry(), s.Config.WiFi
	if entry.Address != "" || p.Uplink.Config().VLAN != 0 && own.InPlace == nil {
		link, err := p.Uplink.StaticLink()
		if err != nil {
			return s, err
		}
		s.Keep = func(tree plan.Tree) ([]plan.Change, error) {
			manager := netconf.Manager(own.NetworkManager)
			changes, _, err := network.PlanStatic(p.Host.Root, tree, manager, link, entry, wifi)
			return changes, err
		}
	}
	s.Board, err = boards.Lookup(own.Board)
	return s, err
}

// refuse names a setting that cannot change on this node while it is a member.
func (p planner) refuse(cfg *config.Config, next *manifest.Manifest, entry config.Node) error {
	const reflash = "; remove the node, copy off any volumes that are on its boot disk, and flash that"
	own, old, onTailnet := p.State.Manifest, p.Machine.Entry(), p.Uplink.Tailnet.InUse()
	address, _ := netip.ParsePrefix(entry.Address) // zero if there is none
	inEtcd := p.State.Member().Address
	was, is := system.StorageOf(own, old).Data, system.StorageOf(next, entry).Data
	// After `claim`, storage.data may be set to the new disk.
	if saved, _ := p.Machine.Disks().BootRecord(); is == "UUID="+saved.DataUUID { // the steps report a failure
		was = is
	}
	switch {
	case cfg.External != nil:
		return errors.New("external is for machines that are in no cluster of ours")
	case (cfg.Tailscale != nil) != onTailnet || onTailnet && cfg.Tailscale.ControlURL != own.Tailscale.ControlURL:
		return errors.New("a cluster cannot move onto a tailnet, off it or to another, as every address would change")
	case entry.Name != old.Name && entry.Name != "" && entry.Name != p.Machine.Name():
		return fmt.Errorf("a Node cannot be renamed to %s"+reflash, entry.Name)
	case entry.Role != old.Role && entry.Role != "" && entry.Role != p.Machine.Role():
		return fmt.Errorf("a member cannot change its role to %s"+reflash, entry.Role)
	case p.State.UsesEtcd() && !onTailnet && address.IsValid() && address.Addr() != inEtcd:
		return fmt.Errorf("etcd knows this server as %s, so it cannot move to %s"+reflash, inEtcd, address.Addr())
	case p.State.UsesEtcd() && !onTailnet && !address.IsValid() && own.InPlace == nil && p.changesVLAN(next, entry):
		return fmt.Errorf("etcd knows this server as %s, and another VLAN would give it another lease; "+
			"if the subnet stays the same, give it that address under nodes; if not, remove the node and flash it",
			inEtcd)
	case is != was && own.Adopted() == nil:
		return fmt.Errorf("storage.data cannot change from %s to %s, since that disk is the node"+reflash, was, is)
	}
	return nil
}

func (p planner) changesVLAN(next *manifest.Manifest, entry config.Node) bool {
	return cmp.Or(entry.Network, &next.Network).VLAN != p.Uplink.Config().VLAN
}

// planCluster works out the settings that all servers will share.
func (p planner) planCluster(ctx context.Context, c *change, next *manifest.Manifest, addonsFile string) error {
	was := p.State.Member().Settings
	is := was
	is.Servers, is.Join, is.K3s = next.Servers, next.Join, k3s.Shared(next.K3s.Server)
	if was.Adopted {
		is.K3s = k3s.Merge(was.K3s, is.K3s)
	}
	for _, key := range slices.Sorted(maps.Keys(k3s.Merge(was.K3s, is.K3s))) {
		before, after := was.K3s[key].Items, is.K3s[key].Items
		sameBalancer := slices.Contains(before, "servicelb") == slices.Contains(after, "servicelb")
		switch {
		case slices.Equal(before, after):
		case key == "tls-san", key == "disable" && sameBalancer:
			c.Cluster = append(c.Cluster, fmt.Sprintf("%s: from %q to %q", key, before, after))
		default:
			return fmt.Errorf("k3s's %s is %q in this cluster, and cannot become %q: "+
				"pods and the other servers depend on it", key, before, after)
		}
	}
	if is.Join != was.Join {
		c.Cluster = append(c.Cluster, fmt.Sprintf("join: from %s to %s", was.Join, is.Join))
	}
	if is.Servers < was.Servers {
		return fmt.Errorf("servers cannot fall from %d to %d; "+
			"`prole-image remove` takes a server out, and leaves its slot empty", was.Servers, is.Servers)
	} else if is.Servers > was.Servers {
		c.Cluster = append(c.Cluster,
			fmt.Sprintf("servers: from %d to %d, with the next machines that join", was.Servers, is.Servers))
	}
	if was.Servers == 1 && is.Servers > 1 {
		c.Disrupts = true
		c.Irreversible = append(c.Irreversible,
			"the move of the datastore from SQLite to etcd; run `prole-image backup` first")
	}
	c.journal.Settings = is
	if p.API.Admit() == nil {
		return nil
	}
	changes, err := addons.Changes(ctx, p.API.Admit().Client, addonsFile)
	c.Cluster = append(c.Cluster, changes...)
	return err
}

// planRestarts finds what must start again.
func (p planner) planRestarts(c *change, next *manifest.Manifest, entry config.Node) error {
	j, manager, old := &c.journal, netconf.Manager(next.NetworkManager), p.Machine.Entry()
	p.planServices(c, next)
	moves := entry.Address != old.Address || entry.Gateway != old.Gateway || !slices.Equal(entry.DNS, old.DNS) ||
		p.changesVLAN(next, entry)
	if moves && !c.touches(manager.Reads) {
		c.Restarts = append(c.Restarts, string(manager))
	}
	j.NewBinary = c.touchesUnder(paths.NodeBinary)
	reconfigures, err := p.Config.WouldChange(next, entry, j.Settings.K3s)
	relinks := cmp.Or(entry.Network, &next.Network).Interface != p.Uplink.Config().Interface
	if j.RestartK3s || reconfigures || moves || relinks || c.Disrupts {
		c.Restarts, c.Disrupts = append(c.Restarts, "k3s"), true
	}
	// A mount that fails stops k3s, the pods are stopped while a new data
	// directory is moved, and a manager that restarts may take the link down.
	was, is := system.StorageOf(p.State.Manifest, old), system.StorageOf(next, entry)
	if !slices.Equal(was.Mounts, is.Mounts) || !slices.Equal(was.Paths, is.Paths) || c.touches(manager.Reads) {
		c.Disrupts, c.Interrupts = true, true
	}
	// Nothing is unmounted under running pods.
	unmounts := slices.ContainsFunc(was.Mounts, func(m config.Mount) bool { return !slices.Contains(is.Mounts, m) })
	j.Reboot = c.touches(netconf.ReadAtBoot) || unmounts
	return err
}

// planBoot has new kernel arguments tried for one boot, where the boot loader can.
func (p planner) planBoot(c *change, boot manifest.Boot) error {
	var files, others []plan.Change
	for _, write := range c.writes {
		if trial.IsBootFile(boot, write.Path) {
			files = append(files, write)
		} else {
			others = append(others, write)
		}
	}
	if len(files) > 0 {
		now, later, err := trial.At(p.Host.Root).OneBoot(boot, files)
		if err != nil {
			return err
		}
		c.journal.Reboot = true
		if now == nil {
			c.Irreversible = append(c.Irreversible,
				"kernel arguments with which it does not boot, as its boot loader cannot try them once")
		} else {
			c.writes, c.journal.Later, c.journal.OneBoot = append(others, now...), later, true
		}
	}
	c.Reboot, c.Disrupts = c.journal.Reboot, c.Disrupts || c.journal.Reboot
	return nil
}
