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

	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
)

// unmountPatience bounds the wait for a volume whose server has gone.
const unmountPatience = 30 * time.Second

// mountTable lists mounts, deepest first, by their paths on the machine.
type mountTable []*mountinfo.Info

func (j *job) mounts() (mountTable, error) {
	all, err := mountinfo.GetMounts(nil)
	if err != nil {
		return nil, fmt.Errorf("read the mount table: %w", err)
	}
	var table mountTable
	for _, m := range all {
		if blockdev.Within(m.Mountpoint, j.Root) {
			m.Mountpoint = rebase(m.Mountpoint, j.Root, "/")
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
func (j *job) workloads(table mountTable) mountTable {
	prefixes := []string{j.resolve(runDir) + "/", j.resolve(netnsDir + "/" + netnsPrefix)}
	if j.hasDisk {
		prefixes = append(prefixes, j.rancher(agentDir).String()+"/containerd/tmpmounts/")
		for _, kubelet := range append([]string{j.binds[kubeletBind].live}, j.kubelets...) {
			prefixes = append(prefixes, kubelet+"/pods/", kubelet+"/plugins/")
		}
	}
	return table.where(func(path string) bool {
		return !j.spared[path] && slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(path, p) })
	})
}

// inside picks the mounts that are among k3s's files.
func (j *job) inside(table mountTable) mountTable {
	dirs := []string{j.resolve(runDir)}
	for _, b := range j.binds {
		dirs = append(dirs, b.live)
	}
	for _, kubelet := range j.kubelets {
		dirs = append(dirs, kubelet+"/pods", kubelet+"/plugins")
	}
	return table.where(func(path string) bool {
		return slices.ContainsFunc(dirs, func(dir string) bool { return strings.HasPrefix(path, dir+"/") })
	})
}

// unmountWorkloads goes round until nothing more gives, since one mount may cover another.
func (j *job) unmountWorkloads(ctx context.Context) error {
	hung := map[string]bool{}
	for before := -1; ; {
		table, err := j.mounts()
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
				hung[path] = !j.atMountPoint(ctx, path, call)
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
func (j *job) atMountPoint(ctx context.Context, path string, call func(at string) error) (returned bool) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		parent, err := j.openFromRoot(filepath.Dir(path), unix.RESOLVE_NO_SYMLINKS)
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
	case <-time.After(unmountPatience):
	}
	return false
}

// spareSources protects what the remaining binds show, such as an emptyDir behind a busy subPath.
func (j *job) spareSources(table mountTable) {
	for _, kept := range j.inside(table) {
		for _, m := range table {
			if m.Major == kept.Major && m.Minor == kept.Minor && blockdev.Within(kept.Root, m.Root) {
				j.spared[rebase(kept.Root, m.Root, m.Mountpoint)] = true
			}
		}
	}
}

// underneath calls use with the directory at path as it is with nothing mounted on it, if there is one.
func (j *job) underneath(path string, use func(*os.File) error) error {
	parent, err := j.open(filepath.Dir(path))
	if unreachable(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer parent.Close()
	d, err := openDir(parent, filepath.Base(path), confined)
	if errors.Is(err, unix.EXDEV) {
		// A copy of the parent's mount, attached nowhere, has none of the mounts on it.
		fd, cloneErr := unix.OpenTree(int(parent.Fd()), "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH)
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
