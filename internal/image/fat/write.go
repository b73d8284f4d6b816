package fat

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prole-image/prole-image/internal/image/imagefs"
)

// chunkSize is large because the library walks a file's whole chain at each write.
const chunkSize = 4 << 20

// WriteFile creates or replaces a file with size bytes from r. Its directory
// must exist. A file that is replaced keeps its spelling and attributes.
func (f *FS) WriteFile(name string, r io.Reader, size int64, now time.Time) error {
	return f.edit("write", name, func(d *directory, base string) error {
		if size > math.MaxUint32 {
			return errors.New("FAT holds no file of 4 GiB or more")
		}
		old, exists := d.find(base)
		var freed int64
		if exists {
			if old.IsDir() {
				return syscall.EISDIR
			}
			chain, err := f.table.chain(old.record.cluster())
			if err != nil {
				return err
			}
			freed = int64(len(chain))
		}
		// The library gives even an empty file a cluster, for a moment.
		if err := f.checkRoom(d, base, max(1, f.clustersFor(size))-freed); err != nil {
			return err
		}
		if exists {
			if err := f.release(old.record.cluster()); err != nil {
				return err
			}
			old.record.setContent(0, 0)
		}
		made, err := f.create(d, base, r, size)
		if err != nil {
			return errors.Join(err, f.writeRecords(d.cluster, d.records))
		}
		if !exists {
			return f.link(d, made, now)
		}
		old.record.setContent(made.cluster(), size)
		old.record.stamp(now)
		return f.writeRecords(d.cluster, d.records)
	})
}

// Mkdir makes a directory, unless it is there. Its parent must exist.
func (f *FS) Mkdir(name string, now time.Time) error {
	return f.edit("mkdir", name, func(d *directory, base string) error {
		if old, exists := d.find(base); exists {
			if !old.IsDir() {
				return syscall.ENOTDIR
			}
			return nil
		}
		if err := f.checkRoom(d, base, 1); err != nil {
			return err
		}
		parent := d.cluster
		if parent == f.rootCluster {
			parent = 0 // how ".." names the root, on FAT32 too
		}
		// A file of one byte provides the name and a cluster.
		made, err := f.create(d, base, strings.NewReader("\x00"), 1)
		if err != nil {
			return errors.Join(err, f.writeRecords(d.cluster, d.records))
		}
		made.short()[11] = attrDir
		made.setContent(made.cluster(), 0)
		made.stamp(now)
		self, up := record(slices.Clone(made.short())), record(slices.Clone(made.short()))
		copy(self, ".          ")
		copy(up, "..         ")
		up.setContent(parent, 0)
		if err := f.writeRecords(made.cluster(), []record{self, up}); err != nil {
			return err
		}
		return f.link(d, made, now)
	})
}

// Remove removes a file or an empty directory, and zeroes what it held. A
// missing one is no error.
func (f *FS) Remove(name string) error {
	old, err := f.lookup(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return imagefs.Error("remove", name, err)
	}
	return f.edit("remove", name, func(d *directory, _ string) error {
		if old.IsDir() {
			if inside, err := f.dir(name); err != nil || len(inside.files) > 0 {
				return cmp.Or[error](err, syscall.ENOTEMPTY)
			}
		}
		if err := f.release(old.record.cluster()); err != nil {
			return err
		}
		isOld := func(r record) bool { return slices.Equal(r, old.record) }
		return f.writeRecords(d.cluster, slices.DeleteFunc(d.records, isOld))
	})
}

// edit runs a change on name's directory, then brings the device up to date.
func (f *FS) edit(op, name string, change func(d *directory, base string) error) error {
	if !fs.ValidPath(name) || name == "." {
		return imagefs.Error(op, name, fs.ErrInvalid)
	}
	d, err := f.dir(path.Dir(name))
	if err != nil {
		return imagefs.Error(op, name, err)
	}
	return imagefs.Error(op, name, errors.Join(change(d, path.Base(name)), f.flush()))
}

// checkRoom refuses, before anything has changed, an entry that cannot be made.
func (f *FS) checkRoom(d *directory, name string, clusters int64) error {
	if _, exists := d.find(name); !exists {
		if len(name) > 255 || strings.HasSuffix(name, ".") || strings.TrimSpace(name) != name ||
			strings.ContainsFunc(name, func(r rune) bool { return r < ' ' || r > '~' }) ||
			strings.ContainsAny(name, `"*:<>?\|`) {
			return errors.New(`a new name on FAT must be plain ASCII without "*:<>?\|, and not end in a dot or space`)
		}
		_, has, err := f.dirExtents(d.cluster)
		if err != nil {
			return err
		}
		const charsPerSlot = 13
		needs := int64(len(slices.Concat(d.records...)) + slotSize*(1+(len(name)+charsPerSlot-1)/charsPerSlot))
		if needs > maxDirBytes || d.cluster == 0 && needs > has {
			return fmt.Errorf("%w: the directory is full", ErrNoSpace)
		}
		clusters += max(0, f.clustersFor(needs-has))
	}
	if free := f.table.free(); clusters > free {
		return fmt.Errorf("%w: it needs %d more bytes, and %d are free",
			ErrNoSpace, clusters*f.clusterSize, free*f.clusterSize)
	}
	return nil
}

// create has the library make a file in d while d is empty, and returns its
// record. The caller must write d's records back, whether or not it fails.
func (f *FS) create(d *directory, name string, r io.Reader, size int64) (record, error) {
	if _, exists := d.find(name); exists {
		name = "NEW" // only the content is wanted, and the library may be unable to spell the name
	}
	if err := f.writeRecords(d.cluster, nil); err != nil {
		return nil, err
	}
	failure := f.call(func() error {
		w, err := f.rootedAt(d.cluster).OpenFile(name, os.O_CREATE|os.O_RDWR)
		if err != nil {
			return err
		}
		buf := make([]byte, min(size, chunkSize))
		for left := size; left > 0; left -= chunkSize {
			chunk := buf[:min(left, chunkSize)]
			if _, err := io.ReadFull(r, chunk); err != nil {
				return fmt.Errorf("read the content: %w", err)
			}
			if _, err := w.Write(chunk); err != nil {
				return err
			}
		}
		return nil
	})
	records, err := f.readRecords(d.cluster)
	if err != nil || len(records) != 1 {
		return nil, errors.Join(errors.New("the entry was not made"), failure, err)
	}
	made := records[0]
	if failure != nil || size == 0 {
		failure = errors.Join(failure, f.release(made.cluster()))
		made.setContent(0, 0)
	}
	return made, failure
}

func (f *FS) link(d *directory, made record, now time.Time) error {
	made.fixShortName(d.records)
	made.stamp(now)
	return f.writeRecords(d.cluster, append(d.records, made))
}
