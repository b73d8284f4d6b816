package fat

import (
	"errors"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/prole-image/prole-image/internal/image/imagefs"
)

// dir returns the directory with this name.
func (f *FS) dir(name string) (*directory, error) {
	if name == "." {
		return f.list(f.rootCluster)
	}
	found, err := f.lookup(name)
	if err != nil {
		return nil, err
	}
	if !found.IsDir() {
		return nil, syscall.ENOTDIR
	}
	if found.record.cluster() == 0 {
		return nil, errors.New("the FAT filesystem is damaged: a directory has no content")
	}
	return f.list(found.record.cluster())
}

// lookup finds any file but the root, which has no record.
func (f *FS) lookup(name string) (file, error) {
	if !fs.ValidPath(name) || name == "." {
		return file{}, fs.ErrInvalid
	}
	d, err := f.dir(path.Dir(name))
	if err != nil {
		return file{}, err
	}
	found, ok := d.find(path.Base(name))
	if !ok {
		return file{}, fs.ErrNotExist
	}
	return found, nil
}

// Mode is what Linux shows by default, since FAT keeps no permissions.
func (f file) Mode() fs.FileMode {
	if f.IsDir() {
		return fs.ModeDir | 0o755
	}
	return 0o755
}

// Lstat describes a file or directory other than the root.
func (f *FS) Lstat(name string) (fs.FileInfo, error) {
	found, err := f.lookup(name)
	if err != nil {
		return nil, imagefs.Error("stat", name, err)
	}
	return found, nil
}

// ReadDir lists a directory, sorted by name.
func (f *FS) ReadDir(name string) ([]fs.DirEntry, error) {
	d, err := f.dir(name)
	if err != nil {
		return nil, imagefs.Error("readdir", name, err)
	}
	var entries []fs.DirEntry
	for _, found := range d.files {
		entries = append(entries, fs.FileInfoToDirEntry(found))
	}
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	return entries, nil
}

// Open opens a regular file.
func (f *FS) Open(name string) (fs.File, error) {
	found, err := f.lookup(name)
	if err == nil && found.IsDir() {
		err = syscall.EISDIR
	}
	if err != nil {
		return nil, imagefs.Error("open", name, err)
	}
	// The library's own reader fails on an empty file, and can read past the end of one.
	ranges, size, err := f.extents(found.record.cluster())
	if err == nil && size < found.record.size() {
		err = errors.New("the FAT filesystem is damaged: the file is longer than its clusters")
	}
	if err != nil {
		return nil, imagefs.Error("open", name, err)
	}
	var parts []io.Reader
	for _, r := range ranges {
		parts = append(parts, io.NewSectionReader(f.dev, r.Offset, r.Length))
	}
	return imagefs.File(found, io.LimitReader(io.MultiReader(parts...), found.record.size())), nil
}
