//go:build linux

package reset

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// job is one reset, with what was found on the machine at its start.
type job struct {
	Machine
	Options
	// hasDisk is false only at the uninstall of a card that never had a data disk.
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
	// spared holds the paths that no deletion may enter.
	spared map[string]bool
	// setUp lists those of them that came with the config or the base.
	setUp []string
	// busy lists the mounts that could not be unmounted.
	busy []string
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
func (m Machine) look(opts Options) (*job, error) {
	j := &job{Machine: m, Options: opts, binds: map[string]bind{}, spared: map[string]bool{}}
	steps := []func() error{
		j.findRoot, j.findRequired, j.findDisk, j.findBinds, j.checkPlain, j.findSetUp, j.findKubelets,
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return nil, orHint(err, "nothing was changed; run this as root, on a node whose disks can be read")
		}
	}
	return j, nil
}

func (j *job) findRoot() (err error) {
	if !filepath.IsAbs(j.Root) {
		return fmt.Errorf("the root %q is not an absolute path", j.Root)
	}
	if j.Root, err = filepath.EvalSymlinks(j.Root); err != nil {
		return err
	}
	d, err := j.open("/")
	if errors.Is(err, unix.ENOSYS) {
		return hint.With(errors.New("this kernel has no openat2, without which a deletion could cross a mount point"),
			"boot Linux 5.6 or later")
	} else if err != nil {
		return err
	}
	return d.Close()
}

// findRequired takes the mounts of every entry under nodes, which saves knowing which one this machine is.
func (j *job) findRequired() error {
	data, err := os.ReadFile(j.host(paths.Manifest))
	if errors.Is(err, fs.ErrNotExist) {
		return nil // an uninstall has got that far
	} else if err != nil {
		return err
	}
	m, err := manifest.Parse(data)
	if err != nil {
		return hint.With(err, "run the prole-firstboot of the release that wrote it; "+
			"flashing the card would erase any data on that")
	}
	j.required, j.hasTailscale = m.Storage.Mounts, m.Tailscale != nil
	for _, node := range m.Nodes {
		if node.Storage != nil {
			j.required = append(j.required, node.Storage.Mounts...)
		}
	}
	for i, required := range j.required {
		j.required[i].Path = j.resolve(required.Path)
		j.spared[j.required[i].Path] = true
	}
	return nil
}

func (j *job) findDisk() error {
	disks := storage.New(storage.Host{Root: j.Root}, config.Storage{}, "")
	card, err := disks.Card()
	if err != nil {
		return err
	}
	if j.uuid, err = disks.MountedUUID(); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if card.DataUUID != "" && card.DataUUID != j.uuid {
		return hint.With(errors.New("the data disk, which holds what makes this machine a node, is not mounted"),
			"connect it and run `mount UUID=%s %s`; if it is lost, flash the card again", card.DataUUID, paths.DataMount)
	}
	if j.hasDisk = j.exists(paths.DataDir); !j.hasDisk && !j.Uninstall {
		return hint.With(errors.New("this machine has no data disk yet, so there is nothing to reset"),
			"`prole-firstboot status` says what it waits for")
	}
	return nil
}

func (j *job) findBinds() error {
	if !j.hasDisk {
		return nil // whatever is at k3s's paths is then not ours
	}
	table, err := j.mounts()
	if err != nil {
		return err
	}
	if j.moved, err = storage.Moved(j.Root); err != nil {
		return err
	}
	for _, b := range slices.Concat(paths.Binds, j.moved) {
		source, target := j.resolve(b.Source), j.resolve(b.Target)
		switch {
		case j.isLink(source) || j.isLink(target):
			return hint.With(fmt.Errorf("%s or %s is a link, which a reset does not follow", b.Target, b.Source), "remove the link")
		case table.has(target) && !j.sameDir(source, target):
			return hint.With(fmt.Errorf("what is mounted at %s is not the data disk's %s", b.Target, b.Source), "unmount it")
		case table.has(target):
			j.binds[b.Target] = bind{live: target, onDisk: source, mounted: true}
		case j.exists(source):
			j.binds[b.Target] = bind{live: source, onDisk: source}
		default: // a disk that was laid out with no binds
			j.binds[b.Target] = bind{live: target, onDisk: target}
		}
	}
	return nil
}

// findKubelets goes by k3s's own settings, which are this machine's alone.
func (j *job) findKubelets() error {
	if !j.hasDisk {
		return nil
	}
	for _, dir := range []string{"k3s", "k3s/config.yaml.d"} {
		settings, err := storage.ReadSettings(j.host(j.settings(dir).String()))
		if err != nil {
			return err
		}
		for _, keys := range settings {
			for _, root := range keys.Flag("kubelet-arg", "root-dir") {
				root = filepath.Dir(j.resolve(filepath.Join("/", root, "pods")))
				for target, b := range j.binds {
					if blockdev.Within(root, target) {
						root = rebase(root, target, b.live)
					}
				}
				j.kubelets = append(j.kubelets, root)
			}
		}
	}
	return nil
}

// checkPlain refuses a link or a mount that leads a part of the membership where no deletion goes.
func (j *job) checkPlain() error {
	if !j.hasDisk {
		return nil
	}
	table, err := j.mounts()
	if err != nil {
		return err
	}
	refuse := func(path string) error {
		return hint.With(fmt.Errorf("%s is a link or a mount point, so a reset cannot clear what k3s keeps there", path),
			"remove the link or unmount it, and keep or erase what it held yourself")
	}
	for _, p := range []place{
		j.rancher("k3s"), j.rancher(agentDir), j.rancher(serverDir), j.rancher(datastoreDir),
		j.settings("k3s"), j.settings("node"), j.onData(paths.NodeDir), j.onData(asideDir),
	} {
		d, err := j.enter(p)
		switch {
		case err == nil:
			_ = d.Close()
		case leadsAway(err):
			return refuse(p.String())
		case !errors.Is(err, fs.ErrNotExist):
			return err
		}
	}
	for _, base := range []string{j.binds[rancherBind].live, j.binds[rancherBind].onDisk} {
		for _, mount := range table.under(filepath.Join(base, serverDir)) {
			if !slices.ContainsFunc(snapshotDirs, func(dir string) bool { return blockdev.Within(mount.Mountpoint, filepath.Join(base, dir)) }) {
				return refuse(mount.Mountpoint)
			}
		}
	}
	return nil
}

// host turns a path of the machine into one that this process can open.
func (j *job) host(path string) string { return filepath.Join(j.Root, path) }

func (j *job) exists(path string) bool {
	_, err := os.Lstat(j.host(path))
	return err == nil
}

func (j *job) isLink(path string) bool { return j.linkTarget(path) != "" }

// linkTarget is empty for anything but a link.
func (j *job) linkTarget(path string) string {
	target, _ := os.Readlink(j.host(path))
	return target
}

func (j *job) sameDir(a, b string) bool {
	x, errA := os.Stat(j.host(a))
	y, errB := os.Stat(j.host(b))
	return errA == nil && errB == nil && os.SameFile(x, y)
}
