//go:build linux

package reset

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/program"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/provision/record"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// layout is what was found on the machine at the start of a reset. Once look has returned it does not change.
type layout struct {
	Options
	tree *tree
	run  program.Runner
	now  func() time.Time
	// hasDisk is false only at the uninstall of a machine that never had a data disk.
	hasDisk bool
	// uuid is the data filesystem's. It is empty where that is root.
	uuid string
	// binds holds, by target, the directories that k3s has on the data disk.
	binds map[string]bind
	// moved lists those of them that are not k3s's own, and hold volumes.
	moved    []paths.Bind
	required []config.Mount
	// kubelets lists the directories that a root-dir gives the kubelet.
	kubelets []string
	// hasTailscale says that the image brought one.
	hasTailscale bool
	// setUp lists the spared paths that came with the config or the base.
	setUp []string
}

// bind is two ways to one directory.
type bind struct {
	// live is the way to delete by, since only there do the mounts under it show.
	live string
	// onDisk is the way to rename by, since a rename cannot leave a bind mount.
	onDisk  string
	mounted bool
}

// look changes nothing, and refuses a machine that a reset would leave half a member.
func (m Machine) look(opts Options) (*layout, error) {
	const next = "nothing was changed; run this as root, on a node whose disks can be read"
	files, err := openTree(m.Root)
	if err != nil {
		return nil, orHint(err, next)
	}
	l := &layout{Options: opts, tree: files, run: m.run, now: m.Now, binds: map[string]bind{}}
	if err := cmp.Or(l.findRequired(), l.findDisk()); err != nil {
		return nil, orHint(err, next)
	}
	if !l.hasDisk {
		return l, nil // whatever is at k3s's paths is then not ours
	}
	for _, step := range []func() error{l.findBinds, l.checkPlain, l.findSetUp, l.findKubelets} {
		if err := step(); err != nil {
			return nil, orHint(err, next)
		}
	}
	return l, nil
}

// findRequired takes the mounts of every entry under nodes, which saves knowing which one this machine is.
func (l *layout) findRequired() error {
	data, err := os.ReadFile(l.tree.host(paths.Manifest))
	if errors.Is(err, fs.ErrNotExist) {
		return nil // an uninstall has got that far
	} else if err != nil {
		return err
	}
	m, err := manifest.Parse(data)
	if err != nil {
		return hint.With(err, "run the prole-firstboot of the release that wrote it; "+
			"flashing the boot disk would erase any data on that")
	}
	l.required, l.hasTailscale = m.Storage.Mounts, m.Tailscale != nil
	for _, node := range m.Nodes {
		if node.Storage != nil {
			l.required = append(l.required, node.Storage.Mounts...)
		}
	}
	for i, required := range l.required {
		l.required[i].Path = l.tree.resolve(required.Path)
		l.tree.spared[l.required[i].Path] = true
	}
	return nil
}

func (l *layout) findDisk() error {
	disks := storage.New(storage.Host{Root: l.tree.root}, config.Storage{}, "")
	saved, err := disks.BootRecord()
	if err != nil {
		return err
	}
	l.uuid, err = disks.MountedUUID()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if saved.DataUUID != "" && saved.DataUUID != l.uuid {
		return hint.With(errors.New("the data disk, which holds what makes this machine a node, is not mounted"),
			"connect it and run `mount UUID=%s %s`; if it is lost, flash the machine again",
			saved.DataUUID, paths.DataMount)
	}
	l.hasDisk = l.tree.exists(paths.DataDir)
	if !l.hasDisk && !l.Uninstall {
		return hint.With(errors.New("this machine has no data disk yet, so there is nothing to reset"),
			"`prole-firstboot status` says what it waits for")
	}
	return nil
}

func (l *layout) findBinds() error {
	table, err := l.tree.mounts()
	if err != nil {
		return err
	}
	l.moved, err = storage.Moved(l.tree.root)
	if err != nil {
		return err
	}
	for _, b := range slices.Concat(paths.Binds, l.moved) {
		source, target := l.tree.resolve(b.Source), l.tree.resolve(b.Target)
		switch {
		case l.tree.isLink(source) || l.tree.isLink(target):
			return hint.With(fmt.Errorf("%s or %s is a link, which a reset does not follow", b.Target, b.Source),
				"remove the link")
		case table.has(target) && !l.tree.sameDir(source, target):
			return hint.With(fmt.Errorf("what is mounted at %s is not the data disk's %s", b.Target, b.Source),
				"unmount it")
		case table.has(target):
			l.binds[b.Target] = bind{live: target, onDisk: source, mounted: true}
		case l.tree.exists(source):
			l.binds[b.Target] = bind{live: source, onDisk: source}
		default: // a disk that was laid out with no binds
			l.binds[b.Target] = bind{live: target, onDisk: target}
		}
	}
	return nil
}

// findKubelets goes by k3s's own settings, which are this machine's alone.
func (l *layout) findKubelets() error {
	for _, dir := range []string{"k3s", "k3s/config.yaml.d"} {
		settings, err := storage.ReadSettings(l.tree.host(l.settings(dir).String()))
		if err != nil {
			return err
		}
		for _, keys := range settings {
			for _, root := range keys.Flag("kubelet-arg", "root-dir") {
				root = filepath.Dir(l.tree.resolve(filepath.Join("/", root, "pods")))
				for target, b := range l.binds {
					if blockdev.Within(root, target) {
						root = rebase(root, target, b.live)
					}
				}
				l.kubelets = append(l.kubelets, root)
			}
		}
	}
	return nil
}

// checkPlain refuses a link or a mount that leads a part of the membership where no deletion goes.
func (l *layout) checkPlain() error {
	table, err := l.tree.mounts()
	if err != nil {
		return err
	}
	refuse := func(path string) error {
		err := fmt.Errorf("%s is a link or a mount point, so a reset cannot clear what k3s keeps there", path)
		return hint.With(err, "remove the link or unmount it, and keep or erase what it held yourself")
	}
	for _, p := range []place{
		l.rancher("k3s"), l.rancher(agentDir), l.rancher(serverDir), l.rancher(datastoreDir),
		l.settings("k3s"), l.settings("node"), l.onData(paths.NodeDir), l.onData(asideDir),
	} {
		d, err := l.tree.enter(p)
		switch {
		case err == nil:
			_ = d.Close()
		case leadsAway(err):
			return refuse(p.String())
		case !errors.Is(err, fs.ErrNotExist):
			return err
		}
	}
	for _, base := range []string{l.binds[rancherBind].live, l.binds[rancherBind].onDisk} {
		for _, mount := range table.under(filepath.Join(base, serverDir)) {
			holds := func(dir string) bool { return blockdev.Within(mount.Mountpoint, filepath.Join(base, dir)) }
			if !slices.ContainsFunc(snapshotDirs, holds) {
				return refuse(mount.Mountpoint)
			}
		}
	}
	return nil
}

// findSetUp spares what the config and the base have among k3s's files, such as
// a manifest or a template for containerd, since the machine joins again with them.
func (l *layout) findSetUp() error {
	if l.Uninstall {
		return nil
	}
	built, err := record.Read(livefs.Tree(l.tree.root))
	if err != nil {
		return err
	}
	files := built.Paths()
	for _, target := range []string{rancherBind, kubeletBind} {
		if l.binds[target].onDisk == l.tree.resolve(target) {
			continue // without a bind, the boot disk has no copy of its own
		}
		if err := l.tree.underneath(target, func(bare *os.File) error {
			return fs.WalkDir(os.DirFS(byDescriptor(bare)), ".", func(name string, e fs.DirEntry, err error) error {
				if err == nil && !e.IsDir() && !storage.IsNodeState(filepath.Join(target, name)) {
					files = append(files, filepath.Join(target, name))
				}
				return err
			})
		}); err != nil {
			return err
		}
	}
	for target, b := range l.binds {
		for _, file := range files {
			if blockdev.Within(file, target) {
				l.tree.spared[rebase(file, target, b.live)] = true
				l.setUp = append(l.setUp, rebase(file, target, b.live))
			}
		}
	}
	return nil
}
