// Package plan describes changes to a machine's files as plain data, so that
// the same list can be printed, written into an image or applied to a running system.
package plan

import (
	"io/fs"
	"time"
)

type Op string

// The kinds of change. Each replaces whatever is at its path, a symlink
// included, and creates missing parents as root-owned with mode 0755.
const (
	OpWrite   Op = "write"
	OpSymlink Op = "symlink"
	OpMkdir   Op = "mkdir"  // an existing directory keeps its entries and takes the mode and owner
	OpRemove  Op = "remove" // a file, symlink or empty directory; a missing one is no error
)

// Change is one change to one path, which is absolute and as the running system sees it.
type Change struct {
	Op   Op
	Path string
	// Data is the content, unless Source names a local file to copy.
	Data     []byte
	Source   string
	Target   string
	Mode     fs.FileMode
	UID, GID int
	// ModTime is set only where the time itself matters.
	ModTime time.Time
	// Secret content is never printed, and never put on FAT.
	Secret bool
	// Lasting is set for what has a life of its own once the machine runs, such as an
	// account or k3s's binary. A later plan for that machine does not take it back.
	Lasting bool
	// Why is a few words for the reader of a dry run.
	Why string
}

// Tree is the read side of a machine's files, with all its filesystems in
// place. Names are as in io/fs, with no leading slash; symlinks resolve inside the tree.
type Tree interface {
	fs.ReadFileFS
	fs.ReadDirFS
	fs.StatFS
	fs.ReadLinkFS
}

// Write returns a change that writes a world-readable, root-owned file.
func Write(path string, data []byte, why string) Change {
	return Change{Op: OpWrite, Path: path, Data: data, Mode: 0o644, Why: why}
}

// WriteSecret returns a change that writes a file that only root may read.
func WriteSecret(path string, data []byte, why string) Change {
	return Change{Op: OpWrite, Path: path, Data: data, Mode: 0o600, Secret: true, Why: why}
}

func Symlink(path, target, why string) Change {
	return Change{Op: OpSymlink, Path: path, Target: target, Why: why}
}

func Mkdir(path string, mode fs.FileMode, why string) Change {
	return Change{Op: OpMkdir, Path: path, Mode: mode, Why: why}
}

func Remove(path, why string) Change {
	return Change{Op: OpRemove, Path: path, Why: why}
}

// Last marks changes as Lasting.
func Last(changes ...Change) []Change {
	for i := range changes {
		changes[i].Lasting = true
	}
	return changes
}

// Owned is what FileInfo.Sys returns in a Tree whose files have owners.
type Owned interface{ Owner() (uid, gid int) }
