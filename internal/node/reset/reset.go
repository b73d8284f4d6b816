//go:build linux

// Package reset takes k3s's state off a machine, and if asked, k3s and us too.
// It does not talk to the cluster. The caller has stopped k3s, its containers
// and the resident service before Apply.
//
// The order is what makes an interruption safe. The identity is copied aside
// before the datastore follows it. The token goes next, and no server starts
// without one. The membership goes last, and no member starts a cluster.
package reset

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/program"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

type Options struct {
	// Uninstall also removes k3s and us.
	Uninstall bool
	// EraseData deletes what would otherwise be kept or set aside.
	EraseData bool
}

// Machine is the system to reset. Whatever Root is, the links and the firewall
// are those of this process's network namespace.
type Machine struct {
	// Root is "/" on a node.
	Root string
	Run  program.Runner
	Now  func() time.Time
}

// BusyError is the result of a reset that did all its work, except to take away these mounts.
type BusyError struct{ Mounts []string }

func (e *BusyError) Error() string {
	return "the reset is done, but these are in use and stay mounted with all their files: " +
		strings.Join(e.Mounts, ", ")
}

type job struct {
	*layout
	// busy lists the mounts that could not be unmounted.
	busy []string
}

// run gives a program longer than iptables waits for its lock, and than systemd waits for a unit to stop.
func (m Machine) run(ctx context.Context, name string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	return m.Run(ctx, name, args...)
}

// Apply resets the machine. After an interruption at any point it can be run again.
func (m Machine) Apply(ctx context.Context, opts Options) error {
	found, err := m.look(opts)
	if err != nil {
		return err
	}
	j := &job{layout: found}
	steps := []func(context.Context) error{
		j.setAside, j.unmountWorkloads, deleteLinks,
		j.clearFirewall, // while k3s's own iptables is still there
		j.deleteState,
	}
	if opts.Uninstall {
		// A service that came back to a machine with no membership would enrol it again.
		steps = append(steps, j.disableUnits, j.forget)
		// The data disk and the required mounts stay in place until the next boot.
		steps = append(steps, j.removeTailscale, j.unlockMountPoints, j.unmountBinds, j.removeUnits, j.removePrograms)
	} else {
		steps = append(steps, j.restoreSettings, j.forget)
	}
	for _, step := range steps {
		if err := step(ctx); err != nil {
			return orHint(fmt.Errorf("the reset is unfinished: %w", err),
				"run it again; it goes on from where it stopped")
		}
	}
	if len(j.busy) > 0 {
		return hint.With(&BusyError{j.busy}, "`fuser -vm PATH` shows what uses one; a reboot takes them away")
	}
	return nil
}

// orHint gives err a next step unless it has one.
func orHint(err error, next string) error {
	if hint.Next(err) != "" {
		return err
	}
	return hint.With(err, "%s", next)
}

// Plan is what Apply would do to the machine as it is now, a line for each thing.
type Plan struct {
	Goes, SetAside, Stays []string
	// AsideDir is the directory for SetAside. It is empty if nothing is set aside.
	AsideDir string
	// KeptAt tells how to find the data disk after an uninstall. It is empty otherwise.
	KeptAt string
}

func (p Plan) String() string {
	var out strings.Builder
	section := func(title string, lines []string) {
		if len(lines) > 0 {
			fmt.Fprintf(&out, "%s:\n  %s\n", title, strings.Join(lines, "\n  "))
		}
	}
	section("Goes", p.Goes)
	section("Set aside in "+p.AsideDir, p.SetAside)
	section("Stays", p.Stays)
	if p.KeptAt != "" {
		out.WriteString(p.KeptAt + "\n")
	}
	return out.String()
}

// Plan changes nothing, and may be called while k3s runs. It refuses what Apply would refuse.
func (m Machine) Plan(ctx context.Context, opts Options) (Plan, error) {
	found, err := m.look(opts)
	if err != nil {
		return Plan{}, err
	}
	p := &planner{layout: found}
	if err := cmp.Or(p.mounted(), p.data(), p.network(ctx)); err != nil {
		return Plan{}, orHint(err, "nothing was changed; run this as root")
	}
	p.programs()
	p.tailscale()
	return p.plan, nil
}

type planner struct {
	*layout
	plan Plan
}

func (p *planner) note(to *[]string, what string, places ...place) {
	var found []string
	for _, at := range places {
		switch path := at.String(); {
		case p.tree.spared[path]: // it has a line of its own
		case to == &p.plan.Goes && p.tree.isLink(path):
			found = append(found, path+" (only the link)")
		case p.tree.exists(path):
			found = append(found, path)
		}
	}
	if len(found) > 0 {
		*to = append(*to, what+": "+strings.Join(found, ", "))
	}
}

func (p *planner) data() error {
	if !p.hasDisk {
		return nil
	}
	p.note(&p.plan.Goes, "containers, pulled images and k3s's own files",
		p.rancher(agentDir), p.rancher(unpackedDir), p.tree.whole(runDir))
	p.note(&p.plan.Goes, "pods' emptyDir volumes and logs", p.bound(kubeletBind), p.bound(podLogsBind))
	for _, kubelet := range p.kubelets {
		p.note(&p.plan.Goes, "pods' emptyDir volumes, and the kubelet's other files in", place{kubelet, "."})
	}
	a, err := p.findAside()
	if err != nil {
		return err
	}
	membership, kept := &p.plan.Goes, &p.plan.Stays
	if a != nil {
		membership, p.plan.AsideDir = &p.plan.SetAside, a.dir.String()
	}
	if p.EraseData {
		kept = &p.plan.Goes
	}
	if p.EraseData || a != nil && len(a.server) > 0 {
		p.note(membership, "the datastore, server token and CA keys", p.rancher(serverDir))
	}
	p.note(membership, "the cluster identity and node key",
		p.onData(memberFile), p.onData(paths.NodeDir).join("node.key"))
	p.note(membership, "k3s's config, tokens and node password", p.settings("k3s"), p.settings("node"))
	p.note(kept, "local-path volumes", p.rancher(volumesDir))
	p.note(kept, "further directories on the data disk", p.volumes()...)
	p.note(kept, "etcd snapshots", p.snapshots()[0])
	p.note(kept, "the snapshot of the last shutdown", p.rancher(shutdownSnapshot))
	p.note(kept, "what was set aside earlier", p.onData(asideDir), p.rancher(agentAsideDir))
	return nil
}

func (p *planner) mounted() error {
	table, err := p.tree.mounts()
	if err != nil {
		return err
	}
	workloads := p.workloads(table)
	if len(workloads) > 0 {
		p.plan.Goes = append(p.plan.Goes,
			fmt.Sprintf("pods' mounts (%d), which are unmounted and not emptied", len(workloads)))
	}
	for _, path := range p.inside(table).points() {
		p.tree.spared[path] = !workloads.has(path)
	}
	for _, path := range slices.Backward(table.points()) {
		if p.tree.spared[path] {
			p.plan.Stays = append(p.plan.Stays, "the mount at "+path+", with all its files")
		}
	}
	return nil
}

func (p *planner) network(ctx context.Context) error {
	pods, own, err := findLinks()
	if err != nil {
		return err
	}
	var names []string
	for _, link := range own {
		names = append(names, link.Attrs().Name)
	}
	if len(pods) > 0 {
		names = append(names, fmt.Sprintf("the pods' (%d)", len(pods)))
	}
	if len(names) > 0 {
		p.plan.Goes = append(p.plan.Goes, "network interfaces: "+strings.Join(names, ", "))
	}
	cleanups, err := p.findCleanups(ctx)
	chains := 0
	for _, c := range cleanups {
		chains += c.chains
	}
	if len(cleanups) > 0 {
		p.plan.Goes = append(p.plan.Goes,
			fmt.Sprintf("k3s's firewall chains (%d), and the rules that jump to them", chains))
	}
	return err
}

func (p *planner) programs() {
	k3s := []place{p.tree.whole(paths.K3sBinary), p.lasting()[0], p.tree.whole(paths.StagedImages)}
	if !p.Uninstall {
		p.note(&p.plan.Stays, "k3s and the image archives, to join again offline",
			append(k3s, p.rancher(imagesDir))...)
		return
	}
	p.note(&p.plan.Goes, "k3s and the image archives", append(k3s, p.tree.toolLinks()...)...)
	p.note(&p.plan.Goes, "prole-firstboot", p.tree.whole(paths.NodeBinary), p.tree.whole(filepath.Dir(paths.Manifest)))
	p.plan.Goes = append(p.plan.Goes,
		"the units of both, the data disk's bind mounts, and the boot disk's record of the cluster")
	p.plan.Stays = append(p.plan.Stays, "the network config, the user and SSH")
	if p.hasDisk && !p.EraseData {
		p.plan.KeptAt = fmt.Sprintf("The kept data will be under %s, with the volumes in %s.",
			paths.DataDir, filepath.Join(p.binds[rancherBind].onDisk, volumesDir))
		if len(p.volumes()) > 0 {
			p.plan.KeptAt += " The further directories will be in " + paths.MovedDir + "."
		}
		if p.uuid != "" {
			p.plan.KeptAt += fmt.Sprintf(" After a reboot, reach it with `mount UUID=%s %s`.",
				p.uuid, paths.DataMount)
		}
	}
}

func (p *planner) tailscale() {
	identity := p.onData(paths.TailscaleState)
	switch {
	case !p.hasTailscale:
	case p.Uninstall:
		p.note(&p.plan.Goes, "Tailscale, and any login that comes over it", p.tree.tailscaleFiles()...)
		p.note(&p.plan.Goes, "the machine's identity on the tailnet, whose admin console will still list it", identity)
	default:
		p.note(&p.plan.Stays, "the machine's identity and address on the tailnet", identity)
	}
}
