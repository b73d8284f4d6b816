package disk

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"

	"github.com/prole-image/prole-image/internal/image/ext4"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/sparse"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Verify opens the image afresh and reads back every change that a later one
// did not replace.
func (im *Image) Verify(changes []plan.Change) error {
	fresh, err := Open(im.file)
	if err != nil {
		return fmt.Errorf("read the image back: %w", err)
	}
	// settled holds what later changes decided, and parents the directories that they needed.
	settled, parents := map[string]plan.Op{}, map[string]bool{}
	for _, c := range slices.Backward(changes) {
		if replaced(c.Path, settled) {
			continue
		}
		name, err := fresh.destination(c)
		if err == nil && !replaced("/"+name, settled) && (c.Op != plan.OpRemove || !parents["/"+name]) {
			err = fresh.check(name, c)
			settled["/"+name] = c.Op
		}
		if err != nil {
			return fmt.Errorf("read %s back from the image: %w", c.Path, err)
		}
		for dir := path.Dir("/" + name); dir != "/" && c.Op != plan.OpRemove; dir = path.Dir(dir) {
			parents[dir] = true
		}
	}
	return nil
}

// replaced reports whether a later change took over p, or did away with a directory above it.
func replaced(p string, settled map[string]plan.Op) bool {
	if _, ok := settled[p]; ok {
		return true
	}
	for dir := path.Dir(p); path.IsAbs(dir) && dir != "/"; dir = path.Dir(dir) {
		if op, ok := settled[dir]; ok && op != plan.OpMkdir {
			return true
		}
	}
	return false
}

func (im *Image) check(name string, c plan.Change) error {
	t := im.Tree()
	info, err := t.Lstat(name)
	switch {
	case c.Op == plan.OpRemove && errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return hint.Cause(err)
	case c.Op == plan.OpRemove:
		return errors.New("it is still there")
	case info.Mode().Type() != map[plan.Op]fs.FileMode{plan.OpMkdir: fs.ModeDir, plan.OpSymlink: fs.ModeSymlink}[c.Op]:
		return fmt.Errorf("it is of the wrong kind (%v)", info.Mode())
	case c.Op == plan.OpSymlink:
		target, err := t.ReadLink(name)
		if err == nil && target != c.Target {
			err = fmt.Errorf("it points to %s, not %s", target, c.Target)
		}
		return err
	}
	if owner, onExt4 := info.Sys().(*ext4.Stat); onExt4 {
		if mode := info.Mode() &^ fs.ModeType; mode != c.Mode&^fs.ModeType || owner.UID != c.UID || owner.GID != c.GID {
			return fmt.Errorf("it is %v %d:%d, not %v %d:%d", mode, owner.UID, owner.GID, c.Mode, c.UID, c.GID)
		}
		if c.Op == plan.OpWrite && !c.ModTime.IsZero() && info.ModTime().Unix() != c.ModTime.Unix() {
			return fmt.Errorf("it is dated %v, not %v", info.ModTime(), c.ModTime)
		}
	}
	if c.Op == plan.OpMkdir {
		return nil
	}
	return sameContent(t, name, info.Size(), c)
}

func sameContent(t plan.Tree, name string, size int64, c plan.Change) error {
	want, err := openContent(context.Background(), c)
	if err != nil {
		return err
	}
	defer want.Close()
	if size != want.size {
		return fmt.Errorf("it has %d bytes, not %d", size, want.size)
	}
	got, err := t.Open(name)
	if err != nil {
		return err
	}
	defer got.Close()
	a, b := make([]byte, min(size, mib)), make([]byte, min(size, mib))
	for left := size; left > 0; left -= mib {
		n := min(left, mib)
		_, errWant := io.ReadFull(want, a[:n])
		_, errGot := io.ReadFull(got, b[:n])
		if err := errors.Join(errWant, errGot); err != nil {
			return err
		}
		if !bytes.Equal(a[:n], b[:n]) {
			return errors.New("its content differs from what was written")
		}
	}
	return nil
}

// InUse is Used for any partitioned image, whether or not it holds a system.
func InUse(r *io.SectionReader) ([]sparse.Range, error) {
	f := &readOnly{SectionReader: r}
	_, volumes, err := readTable(f, r.Size())
	if err != nil {
		return nil, cmp.Or(f.err, err)
	}
	for _, v := range volumes {
		// A journal that has yet to be replayed may claim blocks that are marked free.
		v.probe(f)
		if v.ext4 != nil && !v.ext4.Clean() {
			v.ext4 = nil
		}
	}
	used, err := (&Image{size: r.Size(), volumes: volumes}).Used()
	return used, cmp.Or(f.err, err)
}

// Contents lists what can be recognised on any disk. A filesystem that starts
// where the disk does has the number 0. The only errors are those of reading.
func Contents(r *io.SectionReader) ([]Partition, error) {
	f := &readOnly{SectionReader: r}
	_, volumes, _ := readTable(f, r.Size()) // a disk need have no table
	var found []Partition
	whole := &volume{Partition: Partition{Size: r.Size()}}
	// Boot code in front of a table often looks like the start of FAT.
	whole.probe(f)
	if whole.Type != "unknown" && (whole.Type != "fat" || len(volumes) == 0) {
		found = append(found, whole.Partition)
	}
	for _, v := range volumes {
		v.probe(f)
		found = append(found, v.Partition)
	}
	return found, f.err
}

// readOnly is a reader in the shape that the libraries want. It keeps the first
// failure, which probing would otherwise take for unknown content.
type readOnly struct {
	*io.SectionReader
	err error
}

func (r *readOnly) ReadAt(p []byte, at int64) (int, error) {
	n, err := r.SectionReader.ReadAt(p, at)
	if r.err == nil && !errors.Is(err, io.EOF) {
		r.err = err
	}
	return n, err
}

func (*readOnly) WriteAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }
func (*readOnly) Stat() (fs.FileInfo, error)         { return nil, errors.ErrUnsupported }
func (*readOnly) Close() error                       { return nil }
