//go:build linux

package livefs

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/sparse"
	"github.com/prole-image/prole-image/internal/node/program"
)

// walk visits what is under dir on dir's own filesystem. A mount point is not visited.
// A btrfs subvolume is an error, since cp would take it for one and leave it empty.
func walk(ctx context.Context, dir string, visit func(name string, info fs.FileInfo) error) error {
	var top syscall.Stat_t
	if err := syscall.Stat(dir, &top); err != nil {
		return &fs.PathError{Op: "stat", Path: dir, Err: err}
	}
	return filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		switch {
		case err != nil || ctx.Err() != nil:
			return cmp.Or(err, ctx.Err())
		case info.Sys().(*syscall.Stat_t).Dev == top.Dev:
			return visit(path[len(dir):], info)
		case !info.IsDir():
			return nil
		}
		if mounted, err := mountinfo.Mounted(path); !mounted {
			return cmp.Or(err, fmt.Errorf("%s is a subvolume, which a copy would leave out", path))
		}
		return filepath.SkipDir
	})
}

// Size is the room that a copy of dir takes, at most.
func Size(ctx context.Context, dir string) (bytes int64, _ error) {
	err := walk(ctx, dir, func(_ string, info fs.FileInfo) error {
		bytes += info.Sys().(*syscall.Stat_t).Blocks * 512
		return nil
	})
	return bytes, err
}

// CheckRoom fails unless the filesystem of dir has room for so many bytes, and some to spare.
func CheckRoom(dir string, bytes int64) error {
	var st syscall.Statfs_t
	if err := syscall.Statfs(dir, &st); err != nil {
		return &fs.PathError{Op: "statfs", Path: dir, Err: err}
	}
	const spare = 64 << 20
	free := int64(st.Bavail) * int64(st.Bsize) //nolint:unconvert // Bsize has 32 bits on arm
	if free < bytes+bytes/20+spare {
		return fmt.Errorf("it takes %d MiB, and %s has %d MiB free", bytes>>20, dir, free>>20)
	}
	return nil
}

// CopyTimeout ends a copy that has hung. It allows for some terabytes over USB 2.
const CopyTimeout = 72 * time.Hour

// CopyTree copies what is in from into to, with owners, modes, links and attributes. It then
// reads the copy back from the disk, and compares. Nothing may write to from meanwhile.
func CopyTree(ctx context.Context, run program.Runner, from, to string) error {
	ctx, cancel := context.WithTimeout(ctx, CopyTimeout)
	defer cancel()
	if _, err := run(ctx, "cp", "--archive", "--one-file-system", "--no-target-directory", from, to); err != nil {
		return err
	}
	return Compare(ctx, run, from, to)
}

// ErrDiffers is Compare's error for a copy that is not true.
var ErrDiffers = errors.New("differs from it")

// Compare is the second half of CopyTree.
func Compare(ctx context.Context, run program.Runner, from, to string) error {
	if _, err := run(ctx, "sync", "--file-system", to); err != nil {
		return err
	}
	return walk(ctx, from, func(name string, _ fs.FileInfo) error {
		want, err := describe(from + name)
		if err != nil {
			return err
		}
		if got, err := describe(to + name); err != nil || got != want {
			return fmt.Errorf("the copy of %s %w", from+name, ErrDiffers)
		}
		return nil
	})
}

func describe(path string) (string, error) {
	info, err := withOwner(os.Lstat(path))
	if err != nil {
		return "", err
	}
	uid, gid := info.(owned).Owner()
	target, _ := os.Readlink(path) // empty for anything else
	sum := sha256.New()
	if info.Mode().IsRegular() {
		f, err := os.Open(path)
		if err != nil {
			return "", err
		}
		defer f.Close()
		_ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED) // where the cache cannot be dropped, it is read
		if err := hashData(sum, f, info.Size()); err != nil {
			return "", err
		}
	}
	return fmt.Sprintf("%v %d %d %q %x", info.Mode(), uid, gid, target, sum.Sum(nil)), nil
}

// hashData writes a file's size, and each piece that is not all zeros with its place. So holes need not be read,
// and a volume's replica may be little else, and two files with the same bytes agree wherever their holes are.
func hashData(sum io.Writer, f *os.File, size int64) error {
	const pieceSize = 256 << 10
	fmt.Fprintln(sum, size)
	piece := make([]byte, min(pieceSize, size))
	for at := int64(0); at < size; at += pieceSize {
		data, err := f.Seek(at, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		} else if err != nil {
			return err
		}
		at = data / pieceSize * pieceSize
		n, err := f.ReadAt(piece, at)
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if !sparse.IsZero(piece[:n]) {
			fmt.Fprintln(sum, at)
			_, _ = sum.Write(piece[:n]) // a hash never fails
		}
	}
	return nil
}
