package draft

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/symlink"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// resolve follows the symlinks in name's parents, and its own if follow is set.
// The result need not exist.
func (d *Draft) resolve(name string, follow bool) (string, error) {
	resolved, err := symlink.Resolve(name, func(at string, last bool) (string, error) {
		if last && !follow {
			return "", nil
		}
		switch info, err := d.lstat(Name(at)); {
		case errors.Is(err, fs.ErrNotExist):
		case err != nil:
			return "", err
		case info.Mode()&fs.ModeSymlink != 0:
			return d.readLink(Name(at))
		case !info.IsDir() && !last:
			return "", fmt.Errorf("%s is not a directory", at)
		}
		return "", nil
	})
	return Name(resolved), err
}

func (d *Draft) baseLstat(name string) (fs.FileInfo, error) {
	for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
		if d.replaced[dir] {
			return nil, missing(name)
		}
	}
	return d.base.Lstat(name)
}

func missing(name string) error {
	return &fs.PathError{Op: "open", Path: name, Err: fs.ErrNotExist}
}

func (d *Draft) lstat(name string) (fs.FileInfo, error) {
	c, ok := d.pending[name]
	switch {
	case !ok:
		return d.baseLstat(name)
	case c.Op == plan.OpRemove:
		return nil, missing(name)
	case c.Source == "":
		return planned{c, int64(len(c.Data))}, nil
	}
	info, err := os.Stat(c.Source)
	if err != nil {
		return nil, err
	}
	return planned{c, info.Size()}, nil
}

func (d *Draft) readLink(name string) (string, error) {
	c, ok := d.pending[name]
	if !ok {
		return d.base.ReadLink(name)
	}
	if c.Op != plan.OpSymlink {
		return "", &fs.PathError{Op: "readlink", Path: name, Err: fs.ErrInvalid}
	}
	return c.Target, nil
}

// find resolves a name that must exist.
func (d *Draft) find(name string, follow bool) (string, fs.FileInfo, error) {
	if !fs.ValidPath(name) {
		return "", nil, &fs.PathError{Op: "open", Path: name, Err: fs.ErrInvalid}
	}
	name, err := d.resolve(name, follow)
	if err != nil {
		return "", nil, err
	}
	info, err := d.lstat(name)
	return name, info, err
}

// Resolve returns the path that p leads to, through all symlinks.
func (d *Draft) Resolve(p string) (string, error) {
	name, err := d.resolve(Name(p), true)
	return "/" + name, err
}

func (d *Draft) Lstat(name string) (fs.FileInfo, error) {
	_, info, err := d.find(name, false)
	return info, err
}

func (d *Draft) Stat(name string) (fs.FileInfo, error) {
	_, info, err := d.find(name, true)
	return info, err
}

func (d *Draft) ReadLink(name string) (string, error) {
	name, _, err := d.find(name, false)
	if err != nil {
		return "", err
	}
	return d.readLink(name)
}

// Open implements fs.FS. List a directory with ReadDir.
func (d *Draft) Open(name string) (fs.File, error) {
	name, info, err := d.find(name, true)
	if err != nil {
		return nil, err
	}
	c, ok := d.pending[name]
	switch {
	case !ok:
		return d.base.Open(name)
	case c.Source != "":
		return os.Open(c.Source)
	}
	return plannedFile{bytes.NewReader(c.Data), info}, nil
}

func (d *Draft) ReadFile(name string) ([]byte, error) {
	f, err := d.Open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(f)
}

func (d *Draft) ReadDir(name string) ([]fs.DirEntry, error) {
	name, info, err := d.find(name, true)
	if err != nil {
		return nil, err
	}
	if !info.IsDir() {
		return nil, fmt.Errorf("/%s is not a directory", name)
	}
	var entries []fs.DirEntry
	if old, err := d.baseLstat(name); err == nil && old.IsDir() {
		entries, err = d.base.ReadDir(name)
		if err != nil {
			return nil, err
		}
	}
	entries = slices.DeleteFunc(entries, func(e fs.DirEntry) bool {
		_, changed := d.pending[path.Join(name, e.Name())]
		return changed
	})
	for child, c := range d.pending {
		if path.Dir(child) != name || c.Op == plan.OpRemove {
			continue
		}
		info, err := d.lstat(child)
		if err != nil {
			return nil, err
		}
		entries = append(entries, fs.FileInfoToDirEntry(info))
	}
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	return entries, nil
}

// planned is the fs.FileInfo of what a change will make.
type planned struct {
	change plan.Change
	size   int64
}

func (p planned) Name() string       { return path.Base(p.change.Path) }
func (p planned) Size() int64        { return p.size }
func (p planned) ModTime() time.Time { return p.change.ModTime }
func (p planned) IsDir() bool        { return p.change.Op == plan.OpMkdir }
func (p planned) Sys() any           { return p }

func (p planned) Owner() (uid, gid int) { return p.change.UID, p.change.GID }

func (p planned) Mode() fs.FileMode {
	switch p.change.Op {
	case plan.OpMkdir:
		return fs.ModeDir | p.change.Mode
	case plan.OpSymlink:
		return fs.ModeSymlink | 0o777
	}
	return p.change.Mode
}

type plannedFile struct {
	*bytes.Reader
	info fs.FileInfo
}

func (f plannedFile) Stat() (fs.FileInfo, error) { return f.info, nil }
func (f plannedFile) Close() error               { return nil }
