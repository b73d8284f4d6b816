//go:build linux

package reset

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
)

// unmountTimeout bounds the wait for a volume whose server has gone.
const unmountTimeout = 30 * time.Second

// mountTable lists mounts, deepest first, by their paths on the machine.
type mountTable []*mountinfo.Info

func (t *tree) mounts() (mountTable, error) {
	all, err := mountinfo.GetMounts(nil)
	if err != nil {
		return nil, fmt.Errorf("read the mount table: %w", err)
	}
	var table mountTable
	for _, m := range all {
		if blockdev.Within(m.Mountpoint, t.root) {
			m.Mountpoint = rebase(m.Mountpoint, t.root, "/")
			table = append(table, m)
		}
	}
	slices.SortFunc(table, func(a, b *mountinfo.Info) int { return cmp.Compare(b.Mountpoint, a.Mountpoint) })
	return table, nil
}

func (t mountTable) where(keep func(path string) bool) mountTable {
	return slices.DeleteFunc(slices.Clone(t), func(m *mountinfo.Info) bool { return !keep(m.Mountpoint) })
}

func (t mountTable) has(path string) bool { return slices.Contains(t.points(), path) }

// under leaves out dir itself.
func (t mountTable) under(dir string) mountTable {
	return t.where(func(path string) bool { return strings.HasPrefix(path, dir+"/") })
}

func (t mountTable) points() []string {
	var points []string
	for _, m := range t {
		points = append(points, m.Mountpoint)
	}
	return slices.Compact(points)
}

// workloads picks the mounts that the kubelet, containerd and CNI made.
func (l *layout) workloads(table mountTable) mountTable {
	prefixes := []string{l.tree.resolve(runDir) + "/", l.tree.resolve(netnsDir + "/" + netnsPrefix)}
	if l.hasDisk {
		prefixes = append(prefixes, l.rancher(agentDir).String()+"/containerd/tmpmounts/")
		for _, kubelet := range append([]string{l.binds[kubeletBind].live}, l.kubelets...) {
			prefixes = append(prefixes, kubelet+"/pods/", kubelet+"/plugins/")
		}
	}
	return table.where(func(path string) bool { return !l.tree.spared[path] && text.HasPrefix(path, prefixes...) })
}

// inside picks the mounts that are among k3s's files.
func (l *layout) inside(table mountTable) mountTable {
	dirs := []string{l.tree.resolve(runDir) + "/"}
	for _, b := range l.binds {
		dirs = append(dirs, b.live+"/")
	}
	for _, kubelet := range l.kubelets {
		dirs = append(dirs, kubelet+"/pods/", kubelet+"/plugins/")
	}
	return table.where(func(path string) bool { return text.HasPrefix(path, dirs...) })
}

// unmountWorkloads goes round until nothing more gives, since one mount may cover another.
func (j *job) unmountWorkloads(ctx context.Context) error {
	hung := map[string]bool{}
	for before := -1; ; {
		table, err := j.tree.mounts()
		if err != nil {
			return err
		}
		left := j.workloads(table)
		if len(left) == before {
			j.busy = left.points()
			j.spareSources(table)
			return nil
		}
		before = len(left)
		try := func(path string, call func(string) error) {
			if !hung[path] && ctx.Err() == nil {
				hung[path] = !j.tree.atMountPoint(ctx, path, call)
			}
		}
		// Under a recursive bind, an unmount would spread to the mount that was copied.
		for _, path := range left.points() {
			if len(left.under(path)) > 0 {
				try(path, stopPropagation)
			}
		}
		for _, m := range left {
			try(m.Mountpoint, unmount)
		}
		if err := ctx.Err(); err != nil {
			return err
		}
	}
}

func stopPropagation(at string) error {
	// A mount that covers this one may have a link here, which mount(2) would follow.
	if _, err := os.Readlink(at); err == nil {
		return unix.ELOOP
	}
	return unix.Mount("", at, "", unix.MS_REC|unix.MS_SLAVE, "")
}

// unmount is neither lazy nor forced, so that a volume which has left the table is flushed.
func unmount(at string) error { return unix.Unmount(at, unix.UMOUNT_NOFOLLOW) }

// atMountPoint makes a call on a mount point, reached through no link, and
// reports whether it returned. The mount table tells whether it worked.
func (t *tree) atMountPoint(ctx context.Context, path string, call func(at string) error) (returned bool) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		parent, err := t.openFromRoot(filepath.Dir(path), unix.RESOLVE_NO_SYMLINKS)
		if err != nil {
			return
		}
		defer parent.Close()
		_ = call(filepath.Join(byDescriptor(parent), filepath.Base(path)))
	}()
	select {
	case <-done:
		return true
	case <-ctx.Done():
	case <-time.After(unmountTimeout):
	}
	return false
}

// spareSources protects what the remaining binds show, such as an emptyDir behind a busy subPath.
func (j *job) spareSources(table mountTable) {
	for _, kept := range j.inside(table) {
		for _, m := range table {
			if m.Major == kept.Major && m.Minor == kept.Minor && blockdev.Within(kept.Root, m.Root) {
				j.tree.spared[rebase(kept.Root, m.Root, m.Mountpoint)] = true
			}
		}
	}
}

// underneath calls use with the directory at path as it is with nothing mounted on it, if there is one.
func (t *tree) underneath(path string, use func(*os.File) error) error {
	parent, err := t.open(filepath.Dir(path))
	if unreachable(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer parent.Close()
	d, err := openDir(parent, filepath.Base(path), confined)
	if errors.Is(err, unix.EXDEV) {
		// A copy of the parent's mount, attached nowhere, has none of the mounts on it.
		const flags = unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC | unix.AT_EMPTY_PATH
		fd, cloneErr := unix.OpenTree(int(parent.Fd()), "", flags)
		if cloneErr != nil {
			return &fs.PathError{Op: "look under the mount at", Path: path, Err: cloneErr}
		}
		bare := os.NewFile(uintptr(fd), parent.Name())
		defer bare.Close()
		d, err = openDir(bare, filepath.Base(path), confined)
	}
	if unreachable(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer d.Close()
	return use(d)
}
