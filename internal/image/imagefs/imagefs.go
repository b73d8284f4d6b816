// Package imagefs holds what the filesystems in an image, and the tree across them, need to serve io/fs.
package imagefs

import (
	"io"
	"io/fs"
	"path"
	"syscall"
	"time"
)

// Device is the image that holds a filesystem. It is written to only by the methods that edit.
type Device interface {
	io.ReaderAt
	io.WriterAt
}

// Error gives err an operation and a path. It returns nil for nil.
func Error(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: name, Err: err}
}

func Info(name string, size int64, mode fs.FileMode, modTime time.Time, sys any) fs.FileInfo {
	return info{path.Base(name), size, mode, modTime, sys}
}

type info struct {
	name    string
	size    int64
	mode    fs.FileMode
	modTime time.Time
	sys     any
}

func (i info) Name() string       { return i.name }
func (i info) Size() int64        { return i.size }
func (i info) Mode() fs.FileMode  { return i.mode }
func (i info) ModTime() time.Time { return i.modTime }
func (i info) IsDir() bool        { return i.mode.IsDir() }
func (i info) Sys() any           { return i.sys }

func File(info fs.FileInfo, content io.Reader) fs.File { return file{handle{info}, content} }

func Dir(info fs.FileInfo, entries []fs.DirEntry) fs.File { return &dir{handle{info}, entries} }

type handle struct{ info fs.FileInfo }

func (h handle) Stat() (fs.FileInfo, error) { return h.info, nil }
func (h handle) Close() error               { return nil }

type file struct {
	handle
	io.Reader
}

type dir struct {
	handle
	unread []fs.DirEntry
}

func (d *dir) Read([]byte) (int, error) { return 0, Error("read", d.info.Name(), syscall.EISDIR) }

func (d *dir) ReadDir(n int) ([]fs.DirEntry, error) {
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
