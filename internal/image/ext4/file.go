package ext4

import (
	"io"
	"io/fs"

	"github.com/prole-image/prole-image/internal/image/imagefs"
)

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
