//go:build linux

// Package livefs reads and changes the files of a system that runs, as a plan has them.
package livefs

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Tree returns the files under root, with their owners. Read it through a draft, which keeps links inside root.
func Tree(root string) plan.Tree { return tree{os.DirFS(root).(plan.Tree)} }

type tree struct{ plan.Tree }

func (t tree) Stat(name string) (fs.FileInfo, error)  { return withOwner(t.Tree.Stat(name)) }
func (t tree) Lstat(name string) (fs.FileInfo, error) { return withOwner(t.Tree.Lstat(name)) }

func withOwner(info fs.FileInfo, err error) (fs.FileInfo, error) {
	if err != nil {
		return nil, err
	}
	return owned{info}, nil
}

type owned struct{ fs.FileInfo }

func (o owned) Sys() any { return o }

// Owner gives this process's files to root. On a node they are root's; in a simulation without root they stand for it.
func (o owned) Owner() (uid, gid int) {
	stat := o.FileInfo.Sys().(*syscall.Stat_t)
	if self := os.Geteuid(); self != 0 && int(stat.Uid) == self {
		return 0, 0
	}
	return int(stat.Uid), int(stat.Gid)
}

// Write makes one change, so that a power cut leaves the path as it was or as it is to be. It may be repeated.
func Write(root string, c plan.Change) error {
	if err := write(filepath.Join(root, c.Path), c); err != nil {
		return fmt.Errorf("%s %s: %w", c.Op, c.Path, err)
	}
	return nil
}

func write(path string, c plan.Change) error {
	if c.Op == plan.OpRemove {
		// A directory that has been put to use stays.
		err := os.Remove(path)
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTEMPTY) || errors.Is(err, syscall.EBUSY) {
			return nil
		} else if err != nil {
			return err
		}
		return atomicfile.SyncDir(filepath.Dir(path))
	}
	if err := atomicfile.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	switch c.Op {
	case plan.OpMkdir:
		if err := atomicfile.MkdirAll(path, c.Mode); err != nil {
			return err
		}
		return own(path, c)
	case plan.OpSymlink:
		link := filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+".tmp")
		_ = os.Remove(link) // left by a power cut
		if err := os.Symlink(c.Target, link); err != nil {
			return err
		}
		return atomicfile.Rename(link, path)
	}
	var content io.Reader = bytes.NewReader(c.Data)
	if c.Source != "" {
		source, err := os.Open(c.Source)
		if err != nil {
			return err
		}
		defer source.Close()
		content = source
	}
	f, err := atomicfile.Create(path, 0o600)
	if err != nil {
		return err
	}
	defer f.Discard()
	if _, err := io.Copy(f.File, content); err != nil {
		return err
	}
	if err := own(f.Name(), c); err != nil {
		return err
	}
	return f.Commit()
}

// own sets the owner first, which would clear a set-user-ID bit. FAT has neither, and says so with EPERM.
func own(path string, c plan.Change) error {
	for _, err := range []error{os.Chown(path, c.UID, c.GID), os.Chmod(path, c.Mode)} {
		if err != nil && !errors.Is(err, fs.ErrPermission) {
			return err
		}
	}
	return nil
}

// Describe returns the change that would make a path as it is now. A file's content stays where it is.
func Describe(root, name string) (plan.Change, error) {
	path := filepath.Join(root, name)
	info, err := withOwner(os.Lstat(path))
	if err != nil {
		return plan.Change{}, err
	}
	c := plan.Change{Op: plan.OpWrite, Path: name, Mode: info.Mode() &^ fs.ModeType}
	c.UID, c.GID = info.Sys().(plan.Owned).Owner()
	switch {
	case info.IsDir():
		c.Op = plan.OpMkdir
	case info.Mode()&fs.ModeSymlink != 0:
		c.Op = plan.OpSymlink
		c.Target, err = os.Readlink(path)
	default:
		c.Source = path
	}
	return c, err
}

// Keep returns the changes that will undo these, in order. It copies each replaced file to its own path under dir.
func Keep(root, dir string, changes []plan.Change) (undo []plan.Change, _ error) {
	for _, c := range slices.Backward(changes) {
		old, err := Describe(root, c.Path)
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
			undo = append(undo, plan.Remove(c.Path, ""))
			continue
		}
		if err == nil && old.Op != plan.OpMkdir {
			err = Write(dir, old)
		}
		if err != nil {
			return nil, fmt.Errorf("keep a copy of %s: %w", c.Path, err)
		}
		if old.Source != "" {
			old.Source = filepath.Join(dir, c.Path)
		}
		undo = append(undo, old)
	}
	return undo, nil
}
