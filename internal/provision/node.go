package provision

import (
	"fmt"
	"path"
	"slices"

	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/provision/record"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/units"
)

// node plans what makes the system a node: the payload, our units and the manifest.
func (p *planner) node() ([]plan.Change, error) {
	p.Manifest = p.manifest()
	text, err := p.Manifest.Marshal()
	if err != nil {
		return nil, fmt.Errorf("write the node manifest: %w", err)
	}
	// The record would keep a copy of a manifest that someone has edited, with the secrets that this one drops.
	if err := p.tree.Apply(plan.Remove(paths.Manifest, "the node manifest")); err != nil {
		return nil, err
	}
	changes := slices.Concat(plan.Last(slices.Clone(p.Payload)...), plan.Last(p.k3sLinks()...), p.tailscale(),
		p.units(), []plan.Change{plan.WriteSecret(paths.Manifest, text, "the node manifest")})

	ours := []string{record.Path, paths.NodeBinary, paths.K3sBinary, paths.Credential, paths.Known, paths.Name}
	return changes, p.refuseFiles(changes, ours...)
}

// name leaves room for `flash --name`, and so takes away the name of a base that was flashed with one.
func (p *planner) name() ([]plan.Change, error) {
	blank := fmt.Appendf(nil, "%*s", paths.NameSize, "\n")
	return []plan.Change{plan.Write(paths.Name, blank, "room for flash --name")}, nil
}

func (p *planner) k3sLinks() (changes []plan.Change) {
	for _, name := range []string{"kubectl", "crictl", "ctr"} {
		link := path.Join(path.Dir(paths.K3sBinary), name)
		shadows := p.Node.InPlace != nil && draft.Exists(p.tree, "/usr/bin/"+name)
		if !shadows && !draft.Exists(p.tree, link) {
			changes = append(changes, plan.Symlink(link, path.Base(paths.K3sBinary), "k3s"))
		}
	}
	// k3s's own installer enables it, and it would then start before the node has configured it.
	for _, unit := range []string{units.K3sServer, units.K3sAgent} {
		changes = append(changes,
			plan.Remove("/etc/systemd/system/multi-user.target.wants/"+unit, "the node starts k3s"))
	}
	return changes
}

func (p *planner) tailscale() []plan.Change {
	cfg := p.Config.Tailscale
	if cfg == nil {
		return nil
	}
	// Whoever runs a control server does not expect logs to go to Tailscale's.
	return append(units.Tailscale(cfg.ControlURL != "", p.Config.K3s.Server.Pods()[0]),
		plan.WriteSecret(paths.TailscaleKey, []byte(cfg.AuthKey+"\n"), "the Tailscale auth key"))
}

func (p *planner) units() []plan.Change {
	changes := units.Changes(p.Config.Drain.Timeout)
	if p.Node.InPlace != nil {
		changes = slices.DeleteFunc(changes, func(c plan.Change) bool { return path.Base(c.Path) == units.HostKeys })
	} else {
		changes = append(changes, units.JournalChanges()...)
	}
	if adopted := p.Node.Adopted(); adopted != nil {
		changes = slices.DeleteFunc(changes, func(c plan.Change) bool { return path.Ext(c.Path) == ".mount" })
		changes = append(changes, units.K3s(adopted.DataDir)...)
	}
	return changes
}

func (p *planner) manifest() *manifest.Manifest {
	m, cfg := p.Node, p.Config
	// A running node is given a config that is cut to its role already, and that may not be its image's.
	if p.Target == Image {
		cfg = manifest.ForRole(cfg, m.Role)
	}
	m.Version, m.Board, m.Boot, m.NetworkManager = manifest.Version, p.Board.Name, p.boot, string(p.manager)
	m.Cluster, m.Servers, m.Join, m.Peers, m.External = cfg.Cluster, cfg.Servers, cfg.Join, cfg.Peers, cfg.External
	m.Network, m.Packages, m.Storage, m.Drain, m.Nodes = cfg.Network, cfg.Packages, cfg.Storage, cfg.Drain, cfg.Nodes
	m.K3s.K3sSettings, m.Registries = cfg.K3s.K3sSettings, cfg.Registries
	m.Backups = cfg.Backups
	m.Updates, m.Host = cfg.Updates, cfg.Host
	if m.InPlace == nil {
		m.User, m.SSHKeys, m.WiFi = cfg.User.Name, cfg.User.SSHKeys, cfg.WiFi
	}
	return &m
}
