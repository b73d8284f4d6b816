package ext4

import (
	"io"
	"io/fs"
	"path"
	"syscall"
	"time"
)

// Stat is what FileInfo.Sys returns.
type Stat struct{ UID, GID int }

// Owner lets code that cannot import this package ask for the owner.
func (s *Stat) Owner() (uid, gid int) { return s.UID, s.GID }

type info struct {
	name    string
	size    int64
	mode    fs.FileMode
	modTime time.Time
	owner   Stat
}

func describe(name string, in *inode) info {
	return info{path.Base(name), in.get(inSize), in.mode(), in.modTime(), Stat{int(in.get(inUID)), int(in.get(inGID))}}
}

func (i info) Name() string       { return i.name }
func (i info) Size() int64        { return i.size }
func (i info) Mode() fs.FileMode  { return i.mode }
func (i info) ModTime() time.Time { return i.modTime }
func (i info) IsDir() bool        { return i.mode.IsDir() }
func (i info) Sys() any           { return &i.owner }

// handle is what open files and directories have in common.
type handle struct{ info fs.FileInfo }

func (h handle) Stat() (fs.FileInfo, error) { return h.info, nil }
func (h handle) Close() error               { return nil }

type file struct {
	handle
	*io.SectionReader
}

func (f *FS) open(name string, in *inode) (fs.File, error) {
	if in.isDir() {
		entries, err := f.dirEntries(in)
		return OpenDir(describe(name, in), entries), err
	}
	m, err := f.blockMap(in)
	return file{handle{describe(name, in)}, io.NewSectionReader(mapped{f, m, name}, 0, in.get(inSize))}, err
}

type openDir struct {
	handle
	unread []fs.DirEntry
}

// OpenDir returns an open directory that lists these entries.
func OpenDir(info fs.FileInfo, entries []fs.DirEntry) fs.File { return &openDir{handle{info}, entries} }

func (d *openDir) Read([]byte) (int, error) {
	return 0, pathError("read", d.info.Name(), syscall.EISDIR)
}

func (d *openDir) ReadDir(n int) ([]fs.DirEntry, error) {
	if n > 0 && len(d.unread) == 0 {
		return nil, io.EOF
	}
	if n <= 0 || n > len(d.unread) {
		n = len(d.unread)
	}
	entries := d.unread[:n:n]
	d.unread = d.unread[n:]
	return entries, nil
}

// mapped is a file's blocks, followed by endless zeros.
type mapped struct {
	fs   *FS
	m    *blockMap
	name string
}

func (r mapped) ReadAt(p []byte, at int64) (int, error) {
	if err := r.fs.readMapped(r.m, p, at); err != nil {
		return 0, pathError("read", r.name, err)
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
