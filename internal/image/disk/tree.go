package disk

import (
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/image/imagefs"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/symlink"
)

// tree is the plan.Tree of an image.
type tree struct{ im *Image }

// locate returns the volume that holds name, which has no symlink among its
// parents, and the name inside it.
func (t tree) locate(name string) (home *volume, inner string) {
	home, inner = t.im.root, name
	for _, v := range t.im.volumes {
		if rest, ok := v.holds(name); ok && v.files() != nil && len(v.Mount) > len(home.Mount) {
			home, inner = v, rest
		}
	}
	return home, inner
}

// holds reports whether name is at or below the mount point of v, which is not root.
func (v *volume) holds(name string) (inner string, ok bool) {
	rest, ok := strings.CutPrefix("/"+name+"/", v.Mount+"/")
	return path.Clean(rest), ok && v.Mount != ""
}

func (t tree) lstat(name string) (fs.FileInfo, error) {
	v, inner := t.locate(name)
	if inner != "." || v == t.im.root {
		return v.files().Lstat(inner)
	}
	if v.ext4 == nil {
		return imagefs.Info(name, 0, fs.ModeDir|0o755, time.Time{}, nil), nil // the root of FAT has no entry
	}
	info, err := v.ext4.Lstat(".")
	if err != nil {
		return nil, err
	}
	return renamed(info, name), nil
}

func (t tree) readLink(name string) (string, error) {
	v, inner := t.locate(name)
	if v.ext4 == nil {
		return "", fs.ErrInvalid
	}
	return v.ext4.ReadLink(inner)
}

// resolve follows the symlinks among name's parents, and its own if follow is
// set, across filesystems. The result need not exist.
func (t tree) resolve(name string, follow bool) (string, error) {
	resolved, err := symlink.Resolve(name, func(at string, last bool) (string, error) {
		if at == "/" || last && !follow {
			return "", nil
		}
		info, err := t.lstat(at[1:])
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return "", nil
		case err != nil || info.Mode()&fs.ModeSymlink == 0:
			return "", err
		}
		return t.readLink(at[1:])
	})
	return path.Clean(strings.TrimPrefix(resolved, "/")), err
}

// query resolves name, and gives any error the name as the caller spelled it.
func query[T any](t tree, op, name string, follow bool, fn func(resolved string) (T, error)) (result T, err error) {
	if !fs.ValidPath(name) {
		return result, &fs.PathError{Op: op, Path: name, Err: fs.ErrInvalid}
	}
	resolved, err := t.resolve(name, follow)
	if err == nil {
		result, err = fn(resolved)
	}
	return result, imagefs.Error(op, name, hint.Cause(err))
}

func (t tree) Lstat(name string) (fs.FileInfo, error) { return query(t, "lstat", name, false, t.lstat) }
func (t tree) ReadLink(name string) (string, error) {
	return query(t, "readlink", name, false, t.readLink)
}
func (t tree) ReadDir(name string) ([]fs.DirEntry, error) {
	return query(t, "readdir", name, true, t.readDir)
}

func (t tree) Stat(name string) (fs.FileInfo, error) {
	info, err := query(t, "stat", name, true, t.lstat)
	if err != nil {
		return nil, err
	}
	return renamed(info, name), nil
}

func (t tree) readDir(name string) ([]fs.DirEntry, error) {
	home, inner := t.locate(name)
	entries, err := home.files().ReadDir(inner)
	if err != nil {
		return nil, err
	}
	for _, v := range t.im.volumes {
		if v == t.im.root || v.Mount == "" || v.files() == nil || path.Dir(v.Mount[1:]) != name {
			continue
		}
		info, err := t.lstat(v.Mount[1:])
		if err != nil {
			return nil, err
		}
		entries = slices.DeleteFunc(entries, func(e fs.DirEntry) bool { return e.Name() == info.Name() })
		entries = append(entries, fs.FileInfoToDirEntry(info))
	}
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	return entries, nil
}

func (t tree) Open(name string) (fs.File, error) {
	return query(t, "open", name, true, func(resolved string) (fs.File, error) {
		info, err := t.lstat(resolved)
		if err != nil {
			return nil, err
		}
		if info.IsDir() {
			entries, err := t.readDir(resolved)
			return imagefs.Dir(renamed(info, name), entries), err
		}
		v, inner := t.locate(resolved)
		return v.files().Open(inner)
	})
}

func (t tree) ReadFile(name string) ([]byte, error) {
	return query(t, "read", name, true, func(resolved string) ([]byte, error) {
		v, inner := t.locate(resolved)
		return fs.ReadFile(v.files(), inner)
	})
}

func renamed(info fs.FileInfo, name string) fs.FileInfo {
	return imagefs.Info(name, info.Size(), info.Mode(), info.ModTime(), info.Sys())
}
