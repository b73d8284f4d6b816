//go:build linux

package reset

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
)

// place is a path in two parts. The way to base is the system's, and may have
// links and mounts on it. From there on, rel may have neither.
type place struct{ base, rel string }

func (p place) String() string { return filepath.Join(p.base, p.rel) }

func (p place) join(name string) place { return place{p.base, filepath.Join(p.rel, name)} }

func (p place) parent() place { return place{p.base, filepath.Dir(p.rel)} }

// tree is the machine's files and mounts. No deletion through it follows a link or enters a mount.
type tree struct {
	root string
	// spared holds the paths that no deletion may enter.
	spared map[string]bool
}

var errNoOpenat2 = errors.New("this kernel has no openat2, without which a deletion could cross a mount point")

func openTree(root string) (*tree, error) {
	if !filepath.IsAbs(root) {
		return nil, fmt.Errorf("the root %q is not an absolute path", root)
	}
	root, err := filepath.EvalSymlinks(root)
	if err != nil {
		return nil, err
	}
	t := &tree{root: root, spared: map[string]bool{}}
	d, err := t.open("/")
	if errors.Is(err, unix.ENOSYS) {
		return nil, hint.With(errNoOpenat2, "boot Linux 5.6 or later")
	} else if err != nil {
		return nil, err
	}
	return t, d.Close()
}

// whole is the place of a file or directory whose parent is the system's.
func (t *tree) whole(path string) place {
	path = t.resolve(path)
	return place{filepath.Dir(path), filepath.Base(path)}
}

// confined keeps a lookup on one mount, which a comparison of devices would not do for a bind.
const confined = unix.RESOLVE_BENEATH | unix.RESOLVE_NO_XDEV | unix.RESOLVE_NO_SYMLINKS

// leadsAway reports whether a confined lookup met a mount point, a link or a file.
func leadsAway(err error) bool {
	return errors.Is(err, unix.EXDEV) || errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENOTDIR)
}

// unreachable also covers a path that does not exist.
func unreachable(err error) bool { return errors.Is(err, fs.ErrNotExist) || leadsAway(err) }

// openDir opens a directory. The file's name is its path on the machine.
func openDir(from *os.File, rel string, resolve uint64) (*os.File, error) {
	path := filepath.Join(from.Name(), rel)
	how := &unix.OpenHow{Flags: unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: resolve}
	for {
		fd, err := unix.Openat2(int(from.Fd()), rel, how)
		if err == nil {
			return os.NewFile(uintptr(fd), path), nil
		}
		if !errors.Is(err, unix.EINTR) && !errors.Is(err, unix.EAGAIN) {
			return nil, &fs.PathError{Op: "open", Path: path, Err: err}
		}
	}
}

// byDescriptor is a path to an open directory, for the calls that take no descriptor.
func byDescriptor(d *os.File) string { return fmt.Sprint("/proc/self/fd/", d.Fd()) }

func (t *tree) openFromRoot(path string, resolve uint64) (*os.File, error) {
	fd, err := unix.Open(t.root, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: t.root, Err: err}
	}
	root := os.NewFile(uintptr(fd), "/")
	defer root.Close()
	return openDir(root, path, unix.RESOLVE_IN_ROOT|resolve)
}

// open follows links as the machine would, so never out of its root.
func (t *tree) open(path string) (*os.File, error) {
	return t.openFromRoot(path, unix.RESOLVE_NO_MAGICLINKS)
}

func (t *tree) enter(p place) (*os.File, error) {
	base, err := t.open(p.base)
	if err != nil {
		return nil, err
	}
	defer base.Close()
	return openDir(base, p.rel, confined)
}

// resolve spells path as the mount table would. It does not look at the last element, which may be a dead mount.
func (t *tree) resolve(path string) string {
	if d, err := t.open(filepath.Dir(path)); err == nil {
		defer d.Close()
		if dir, err := os.Readlink(byDescriptor(d)); err == nil && blockdev.Within(dir, t.root) {
			return filepath.Join(rebase(dir, t.root, "/"), filepath.Base(path))
		}
	}
	return filepath.Clean(path)
}

// rebase moves a path that is within from to the same spot within to.
func rebase(path, from, to string) string { return filepath.Join(to, path[len(from):]) }

// list returns what is in a directory, in order, without the places in except.
func (t *tree) list(dir place, except ...place) ([]place, error) {
	d, err := t.enter(dir)
	if unreachable(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer d.Close()
	names, err := d.Readdirnames(0)
	slices.Sort(names)
	var found []place
	for _, name := range names {
		if p := dir.join(name); !slices.Contains(except, p) {
			found = append(found, p)
		}
	}
	return found, err
}

// remove deletes each place with all that is under it, durably and in order.
// It leaves mounts and spared paths, and the directories that lead to them.
func (t *tree) remove(ctx context.Context, places ...place) error {
	for _, p := range places {
		parent, err := t.enter(p.parent())
		if unreachable(err) {
			continue
		} else if err != nil {
			return err
		}
		_, err = t.removeAt(ctx, parent, filepath.Base(p.rel))
		if err == nil {
			err = syncDir(parent)
		}
		_ = parent.Close()
		if errors.Is(err, unix.EPERM) {
			return hint.With(err,
				"if `lsattr -d` shows that it is immutable, clear that with `chattr -i`; then run the reset again")
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (t *tree) removeAt(ctx context.Context, parent *os.File, name string) (gone bool, err error) {
	path := filepath.Join(parent.Name(), name)
	if t.spared[path] {
		return false, nil
	}
	flags := 0
	switch d, err := openDir(parent, name, confined); {
	case errors.Is(err, fs.ErrNotExist):
		return true, nil
	case errors.Is(err, unix.EXDEV):
		return false, nil
	case leadsAway(err): // a file or a link
	case err != nil:
		return false, err
	default:
		empty, err := t.empty(ctx, d)
		_ = d.Close()
		if !empty || err != nil {
			return false, err
		}
		flags = unix.AT_REMOVEDIR
	}
	if err := ctx.Err(); err != nil {
		return false, err
	}
	err = unix.Unlinkat(int(parent.Fd()), name, flags)
	switch {
	case err == nil, errors.Is(err, unix.ENOENT):
		return true, nil
	case errors.Is(err, unix.EBUSY): // a mount point by way of another bind
		return false, nil
	}
	return false, &fs.PathError{Op: "delete", Path: path, Err: err}
}

func (t *tree) empty(ctx context.Context, d *os.File) (emptied bool, err error) {
	names, err := d.Readdirnames(0)
	if err != nil {
		return false, err
	}
	emptied = true
	for _, name := range names {
		gone, err := t.removeAt(ctx, d, name)
		if err != nil {
			return false, err
		}
		emptied = emptied && gone
	}
	return emptied, nil
}

// prune removes a directory if it is empty.
func (t *tree) prune(p place) {
	if parent, err := t.enter(p.parent()); err == nil {
		_ = unix.Unlinkat(int(parent.Fd()), filepath.Base(p.rel), unix.AT_REMOVEDIR)
		_ = parent.Close()
	}
}

// syncDir passes over a filesystem that has nothing to make durable.
func syncDir(d *os.File) error {
	if err := d.Sync(); !errors.Is(err, unix.EINVAL) {
		return err
	}
	return nil
}

// host turns a path of the machine into one that this process can open.
func (t *tree) host(path string) string { return filepath.Join(t.root, path) }

func (t *tree) exists(path string) bool {
	_, err := os.Lstat(t.host(path))
	return err == nil
}

func (t *tree) isLink(path string) bool { return t.linkTarget(path) != "" }

// linkTarget is empty for anything but a link.
func (t *tree) linkTarget(path string) string {
	target, _ := os.Readlink(t.host(path))
	return target
}

func (t *tree) sameDir(a, b string) bool {
	x, errA := os.Stat(t.host(a))
	y, errB := os.Stat(t.host(b))
	return errA == nil && errB == nil && os.SameFile(x, y)
}

// move renames durably, and replaces nothing.
func (t *tree) move(ctx context.Context, from, to place) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := atomicfile.MkdirAll(t.host(to.parent().String()), 0o700); err != nil {
		return err
	}
	fromDir, err := t.enter(from.parent())
	if err != nil {
		return err
	}
	defer fromDir.Close()
	toDir, err := t.enter(to.parent())
	if err != nil {
		return err
	}
	defer toDir.Close()
	fromName, toName := filepath.Base(from.rel), filepath.Base(to.rel)
	if err := unix.Renameat2(int(fromDir.Fd()), fromName, int(toDir.Fd()), toName, unix.RENAME_NOREPLACE); err != nil {
		return fmt.Errorf("move %s to %s: %w", from, to, err)
	}
	return errors.Join(syncDir(toDir), syncDir(fromDir))
}

// hasSystemd goes by a directory that only a system which systemd has booted has.
func (t *tree) hasSystemd() bool { return t.exists("/run/systemd/system") }
