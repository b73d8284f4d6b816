//go:build linux

package storage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// prepareMountPoint makes a directory ready to be mounted on, and refuses one whose files that would hide.
func (m *machine) prepareMountPoint(ctx context.Context, dir string) error {
	file, err := m.firstFile(dir, anyFile)
	if err != nil {
		return err
	}
	if file != "" && file != dir {
		return reason.DataInTheWay.Errorf("%s holds files, such as %s.", dir, file)
	}
	return m.makeMountPoint(ctx, dir)
}

// makeMountPoint is prepareMountPoint for a directory whose files have been seen to.
func (m *machine) makeMountPoint(ctx context.Context, dir string) error {
	if info, err := os.Lstat(m.path(dir)); err == nil && !info.IsDir() {
		return reason.DataInTheWay.Errorf("%s is a link or a file, and has to be a directory.", dir)
	}
	if err := atomicfile.MkdirAll(m.path(dir), 0o755); err != nil {
		return fmt.Errorf("make the mount point %s: %w", dir, err)
	}
	m.setImmutable(ctx, dir, true)
	return nil
}

// walk visits dir, if it exists, and what is under it, by the node's paths.
func (m *machine) walk(dir string, visit func(path string, e fs.DirEntry) error) error {
	return filepath.WalkDir(m.path(dir), func(path string, e fs.DirEntry, err error) error {
		switch {
		case e == nil && errors.Is(err, fs.ErrNotExist):
			return nil
		case err != nil:
			return fmt.Errorf("look into %s: %w", dir, err)
		}
		return visit(dir+strings.TrimPrefix(path, m.path(dir)), e)
	})
}

// firstFile returns the first thing at or under dir that is no directory and counts, or "".
func (m *machine) firstFile(dir string, counts func(path string) bool) (file string, _ error) {
	err := m.walk(dir, func(path string, e fs.DirEntry) error {
		if e.IsDir() || !counts(path) {
			return nil
		}
		file = path
		return fs.SkipAll
	})
	return file, err
}

func anyFile(string) bool { return true }

// setImmutable sets whether anything can be created in a bare mount point, so
// that a write fails when the mount is gone, and does not land on the boot disk.
// Not every filesystem can do that, and the guard does not depend on it.
func (m *machine) setImmutable(ctx context.Context, dir string, want bool) {
	f, err := os.Open(m.path(dir))
	if err != nil {
		return
	}
	defer f.Close()
	const immutableFlag = 0x10 // FS_IMMUTABLE_FL
	// Setting the flag again would be a write to the boot disk at every boot.
	if flags, _ := unix.IoctlGetUint32(int(f.Fd()), unix.FS_IOC_GETFLAGS); (flags&immutableFlag != 0) == want {
		return
	}
	change := "-i"
	if want {
		change = "+i"
	}
	if err := m.run(ctx, "chattr", change, m.path(dir)); err != nil {
		m.Log.Warn("cannot change a mount point's immutable flag", "path", dir, "error", err)
	}
}

func (m *machine) mount(ctx context.Context, fsType, options, source, point string) error {
	return m.run(ctx, "mount", "-t", fsType, "-o", options, source, m.path(point))
}

// mountApart mounts in a scope of its own, where the daemon of a FUSE filesystem outlives this program's unit and, at
// a shutdown, the drain. The text goes by the environment, since systemd-run would expand a $ in an argument.
func (m *machine) mountApart(ctx context.Context, fsType, options, source, point string) error {
	return m.run(ctx, "systemd-run", "--scope", "--quiet", "--collect", "--property=DefaultDependencies=no",
		"-E", "TYPE="+fsType, "-E", "OPTIONS="+options, "-E", "WHAT="+source, "-E", "WHERE="+m.path(point),
		"sh", "-c", `exec mount -t "$TYPE" -o "$OPTIONS" "$WHAT" "$WHERE"`)
}

func (m *machine) bind(ctx context.Context, b paths.Bind) error {
	if err := m.makeMountPoint(ctx, b.Target); err != nil {
		return err
	}
	// The options are those of the binds' units.
	if err := m.mount(ctx, "none", "bind,private,shared", m.path(b.Source), b.Target); err != nil {
		return fmt.Errorf("bind %s to the data disk: %w", b.Target, err)
	}
	return nil
}

// unmount takes away everything that is mounted at path, with the mounts under it.
// It is lazy because a dead disk or a dead server would never let go, and it does not look at the path.
func (m *machine) unmount(ctx context.Context, path string) error {
	const deepestStack = 16
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for range deepestStack {
		sys, err := blockdev.Read(m.Root)
		if err != nil {
			return err
		}
		mount, ok := sys.MountedAt(path)
		if !ok {
			return nil
		}
		if err := m.run(ctx, "umount", "--lazy", "--no-canonicalize", m.path(mount.Mountpoint)); err != nil {
			return fmt.Errorf("unmount %s: %w", path, err)
		}
	}
	return fmt.Errorf("unmount %s: it is still mounted", path)
}

// absent reports true only for a path that is surely not there.
func (m *machine) absent(path string) bool {
	_, err := os.Lstat(m.path(path))
	return errors.Is(err, fs.ErrNotExist)
}
