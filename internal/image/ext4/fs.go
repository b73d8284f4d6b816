package ext4

import (
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"syscall"

	"github.com/prole-image/prole-image/internal/image/imagefs"
)

const (
	maxSymlinks = 40

	// ReadFile refuses what a damaged inode may claim: more than maxWholeFile, or
	// more than both the filesystem and the allowance for sparse files.
	maxWholeFile    = 1 << 30
	sparseAllowance = 64 << 20
)

// resolve walks name from the root, following a symlink in the last place only
// if told to. If mkdir is not nil, it makes each directory that is missing.
func (f *FS) resolve(name string, follow bool, mkdir func(parent *inode, name string) (*inode, error)) (*inode, error) {
	root, err := f.inode(rootInode)
	if err != nil {
		return nil, err
	}
	stack := []*inode{root}
	for parts, links := strings.Split(name, "/"), 0; len(parts) > 0; {
		part, dir := parts[0], stack[len(stack)-1]
		parts = parts[1:]
		switch {
		case !dir.isDir():
			return nil, syscall.ENOTDIR
		case part == "" || part == ".":
			continue
		case part == "..":
			stack = stack[:max(1, len(stack)-1)]
			continue
		}
		in, err := f.lookup(dir, part)
		if err == nil && in == nil {
			if mkdir == nil {
				return nil, fs.ErrNotExist
			}
			in, err = mkdir(dir, part)
		}
		if err != nil {
			return nil, err
		}
		if in.kind() != typeSymlink || !follow && len(parts) == 0 {
			if slices.ContainsFunc(stack, func(above *inode) bool { return above.n == in.n }) {
				return nil, corrupt("directory inode %d is inside itself", in.n)
			}
			stack = append(stack, in)
			continue
		}
		links++
		if links > maxSymlinks {
			return nil, syscall.ELOOP
		}
		target, err := f.target(in)
		if err != nil {
			return nil, err
		}
		if target[0] == '/' {
			stack = stack[:1]
		}
		parts = append(strings.Split(target, "/"), parts...)
	}
	return stack[len(stack)-1], nil
}

// target returns where a symlink points, which is never "".
func (f *FS) target(in *inode) (string, error) {
	size := in.get(inSize)
	if size == 0 || size >= f.blockSize {
		return "", corrupt("symlink inode %d has %d bytes", in.n, size)
	}
	if !in.hasBlocks() {
		return string(in.root()[:size]), nil
	}
	target, err := f.content(in)
	return string(target), err
}

func (f *FS) content(in *inode) ([]byte, error) {
	size := in.get(inSize)
	if in.isDir() {
		return nil, syscall.EISDIR
	}
	if size > min(maxWholeFile, max(f.Size(), sparseAllowance)) {
		return nil, fmt.Errorf("%d bytes are too many to read at once", size)
	}
	m, err := f.blockMap(in)
	if err != nil {
		return nil, err
	}
	data := make([]byte, size)
	return data, f.readMapped(m, data, 0)
}

// withInode calls do on the inode that name resolves to, and gives any error the operation and path.
func withInode[T any](f *FS, op, name string, follow bool, do func(*inode) (T, error)) (result T, err error) {
	in, err := (*inode)(nil), fs.ErrInvalid
	if fs.ValidPath(name) {
		in, err = f.resolve(name, follow, nil)
	}
	if err == nil {
		result, err = do(in)
	}
	return result, imagefs.Error(op, name, err)
}

func (f *FS) Open(name string) (fs.File, error) {
	return withInode(f, "open", name, true, func(in *inode) (fs.File, error) { return f.open(name, in) })
}

// ReadFile returns the content of a file of up to 1 GiB. Open reads any.
func (f *FS) ReadFile(name string) ([]byte, error) {
	return withInode(f, "read", name, true, f.content)
}

// ReadDir returns a directory's entries, sorted by name.
func (f *FS) ReadDir(name string) ([]fs.DirEntry, error) {
	return withInode(f, "readdir", name, true, f.dirEntries)
}

// Lstat describes a file, or a symlink itself. The result's Sys is a *Stat.
func (f *FS) Lstat(name string) (fs.FileInfo, error) {
	return withInode(f, "lstat", name, false, func(in *inode) (fs.FileInfo, error) { return describe(name, in), nil })
}

func (f *FS) ReadLink(name string) (string, error) {
	return withInode(f, "readlink", name, false, func(in *inode) (string, error) {
		if in.kind() != typeSymlink {
			return "", fs.ErrInvalid
		}
		return f.target(in)
	})
}

func (f *FS) dirEntries(in *inode) ([]fs.DirEntry, error) {
	d, err := f.directory(in)
	if err != nil {
		return nil, err
	}
	entries, err := d.list()
	if err != nil {
		return nil, err
	}
	slices.SortFunc(entries, func(a, b entry) int { return strings.Compare(a.name, b.name) })
	list := make([]fs.DirEntry, len(entries))
	for i, x := range entries {
		if i > 0 && x.name == entries[i-1].name {
			return nil, corrupt("directory inode %d has two entries named %q", in.n, x.name)
		}
		child, err := f.inode(x.inode)
		if err != nil {
			return nil, err
		}
		list[i] = fs.FileInfoToDirEntry(describe(x.name, child))
	}
	return list, nil
}

// Stat is what FileInfo.Sys returns.
type Stat struct{ UID, GID int }

// Owner lets code that cannot import this package ask for the owner.
func (s *Stat) Owner() (uid, gid int) { return s.UID, s.GID }

func describe(name string, in *inode) fs.FileInfo {
	return imagefs.Info(name, in.get(inSize), in.mode(), in.modTime(), &Stat{int(in.get(inUID)), int(in.get(inGID))})
}

func (f *FS) open(name string, in *inode) (fs.File, error) {
	if in.isDir() {
		entries, err := f.dirEntries(in)
		return imagefs.Dir(describe(name, in), entries), err
	}
	m, err := f.blockMap(in)
	return imagefs.File(describe(name, in), io.NewSectionReader(mapped{f, m, name}, 0, in.get(inSize))), err
}

// mapped is a file's blocks, followed by endless zeros.
type mapped struct {
	fs   *FS
	m    *blockMap
	name string
}

func (r mapped) ReadAt(p []byte, at int64) (int, error) {
	if err := r.fs.readMapped(r.m, p, at); err != nil {
		return 0, imagefs.Error("read", r.name, err)
	}
	return len(p), nil
}

// readMapped fills p from a file's blocks, with zeros for holes.
func (f *FS) readMapped(m *blockMap, p []byte, at int64) error {
	for len(p) > 0 {
		x, found := m.find(at / f.blockSize)
		start, n := x.logical*f.blockSize, int64(len(p))
		if found && at < start {
			n = min(n, start-at)
		} else if found {
			n = min(n, start+x.count*f.blockSize-at)
		}
		if !found || at < start || x.unwritten {
			clear(p[:n])
		} else if err := f.readAt(p[:n], x.start*f.blockSize+at-start); err != nil {
			return err
		}
		p, at = p[n:], at+n
	}
	return nil
}
