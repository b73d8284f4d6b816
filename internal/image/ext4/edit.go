package ext4

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"path"
	"strings"
	"syscall"
	"time"

	"github.com/prole-image/prole-image/internal/image/imagefs"
)

const (
	maxLinks = 65000
	// maxFileSize keeps a file's count of sectors within 32 bits, which all feature sets allow.
	maxFileSize = 1 << 40
)

type Attr struct {
	// Mode gives the permissions, with setuid, setgid and sticky.
	Mode     fs.FileMode
	UID, GID int
	// ModTime, if zero, is the editor's now.
	ModTime time.Time
}

func (a Attr) check() error {
	if min(a.UID, a.GID) < 0 || int64(max(a.UID, a.GID)) >= math.MaxUint32 {
		return fmt.Errorf("%d:%d is not an owner", a.UID, a.GID)
	}
	return nil
}

// place is a name in a directory, and the inode that has it now, if any.
type place struct {
	dir  *inode
	name string
	old  *inode
}

// edit calls do with the place of name, following symlinks among its parents.
func (e *Editor) edit(op, name string, makeParents bool, do func(place) error) error {
	if !fs.ValidPath(name) || strings.Contains(name, "\x00") {
		return imagefs.Error(op, name, fs.ErrInvalid)
	}
	var mkdir func(*inode, string) (*inode, error)
	if makeParents {
		mkdir = func(dir *inode, name string) (*inode, error) {
			return e.mkdir(place{dir: dir, name: name}, Attr{Mode: 0o755})
		}
	}
	p := place{name: path.Base(name)}
	var err error
	p.dir, err = e.resolve(path.Dir(name), true, mkdir)
	if err == nil {
		p.old, err = e.lookup(p.dir, p.name)
	}
	if err == nil {
		err = do(p)
	}
	return imagefs.Error(op, name, err)
}

// WriteFile makes name a new file with the first size bytes of r.
//
// Like Symlink and Mkdir, it creates missing parents (root's, mode 0755) and
// replaces whatever has the name, short of a directory with entries. Other hard
// links to a replaced file keep its content. On failure the old file stays,
// unless r fails after the new one could be fitted only in the old one's room.
func (e *Editor) WriteFile(name string, r io.Reader, size int64, a Attr) error {
	if size < 0 || size > maxFileSize {
		return imagefs.Error("write", name, fmt.Errorf("a file cannot have %d bytes", size))
	}
	return e.edit("write", name, true, func(p place) error {
		if err := a.check(); err != nil {
			return err
		}
		if err := e.makeRoom(&p, ceilDiv(size, e.blockSize)); err != nil {
			return err
		}
		_, err := e.create(p, typeRegular, a, func(in *inode) error { return e.store(in, r, size) })
		return err
	})
}

// makeRoom removes the old file first where the new one is sure to fit then, and may not otherwise.
func (e *Editor) makeRoom(p *place, blocks int64) error {
	need := blocks + e.treeBlocks(blocks)
	fits := need <= e.freeBlocks && e.freeInodes > 0
	if fits || p.old == nil || p.old.kind() != typeRegular || p.old.get(inLinks) > 1 {
		return nil
	}
	m, err := e.blockMap(p.old)
	if err != nil || need > e.freeBlocks+m.blocks {
		return err
	}
	err = e.relink(*p, nil)
	p.old = nil
	return err
}

func (e *Editor) Symlink(name, target string) error {
	if target == "" || strings.Contains(target, "\x00") {
		return imagefs.Error("symlink", name, fmt.Errorf("%q cannot be a target", target))
	}
	size := int64(len(target))
	if size >= min(e.blockSize, 4096) {
		return imagefs.Error("symlink", name, syscall.ENAMETOOLONG)
	}
	return e.edit("symlink", name, true, func(p place) error {
		_, err := e.create(p, typeSymlink, Attr{Mode: 0o777}, func(in *inode) error {
			if len(target) >= len(in.root()) {
				return e.store(in, strings.NewReader(target), size)
			}
			copy(in.root(), target)
			in.set(inSize, size)
			return nil
		})
		return err
	})
}

// Mkdir makes name a directory. One that exists keeps its entries and takes the attributes.
func (e *Editor) Mkdir(name string, a Attr) error {
	return e.edit("mkdir", name, true, func(p place) error {
		if err := a.check(); err != nil {
			return err
		}
		if p.old == nil || !p.old.isDir() {
			_, err := e.mkdir(p, a)
			return err
		}
		p.old.setAccess(a)
		p.old.stamp(e.now, inChangeTime, inModTime)
		if !a.ModTime.IsZero() {
			p.old.stamp(a.ModTime, inModTime)
		}
		return e.writeInode(p.old)
	})
}

func (e *Editor) mkdir(p place, a Attr) (*inode, error) {
	if p.dir.get(inLinks) >= maxLinks {
		return nil, errors.New("the parent has too many subdirectories")
	}
	return e.create(p, typeDir, a, func(in *inode) error {
		in.set(inLinks, 2)
		block := e.encodeLeaf(in, []entry{e.entryFor(".", in), e.entryFor("..", p.dir)})
		return e.store(in, bytes.NewReader(block), e.blockSize)
	})
}

// Remove removes anything but a directory with entries. A missing name is no error.
func (e *Editor) Remove(name string) error {
	err := e.edit("remove", name, false, func(p place) error {
		if p.old == nil {
			return nil
		}
		if err := e.checkRemovable(p); err != nil {
			return err
		}
		return e.relink(p, nil)
	})
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil
	}
	return err
}

func (e *Editor) checkRemovable(p place) error {
	if p.old == nil || !p.old.isDir() {
		return nil
	}
	if p.old.n == rootInode {
		return syscall.EISDIR
	}
	d, err := e.directory(p.old)
	if err != nil {
		return err
	}
	entries, err := d.list()
	if len(entries) > 0 {
		return syscall.ENOTEMPTY
	}
	return err
}

// create makes an inode, has fill give it content, and puts it in its place.
func (e *Editor) create(p place, kind int64, a Attr, fill func(*inode) error) (*inode, error) {
	if len(p.name) > maxName {
		return nil, syscall.ENAMETOOLONG
	}
	if err := e.checkRemovable(p); err != nil {
		return nil, err
	}
	in, err := e.newInode(p.dir, kind, a)
	if err != nil {
		return nil, err
	}
	if err := fill(in); err != nil {
		return nil, undone(err, e.release(in))
	}
	if err := e.writeInode(in); err != nil {
		return nil, err
	}
	err = e.relink(p, in)
	if errors.Is(err, ErrNoSpace) {
		err = undone(err, e.release(in))
	}
	return in, err
}

// relink gives a place to in, or to nothing, and drops the old inode's link.
func (e *Editor) relink(p place, in *inode) error {
	if err := e.setEntry(p.dir, p.name, in); err != nil {
		return err
	}
	// A count of 1 on a directory stands for more subdirectories than it can count.
	if p.dir.get(inLinks) > 1 {
		if in != nil && in.isDir() {
			p.dir.add(inLinks, 1)
		}
		if p.old != nil && p.old.isDir() {
			p.dir.add(inLinks, -1)
		}
	}
	p.dir.stamp(e.now, inChangeTime, inModTime)
	if err := e.writeInode(p.dir); err != nil || p.old == nil {
		return err
	}
	if p.old.isDir() || p.old.get(inLinks) == 1 {
		return e.release(p.old)
	}
	p.old.add(inLinks, -1)
	p.old.stamp(e.now, inChangeTime)
	return e.writeInode(p.old)
}
