package ext4

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/image/imagefs"
	"github.com/prole-image/prole-image/internal/lib/sparse"
)

// chunkSize is the most that one read or write moves.
const chunkSize = 1 << 20

// Editor changes a filesystem. Reads through it see each change at once; for
// others the filesystem is whole after Flush. It is not safe for concurrent use.
type Editor struct {
	*FS
	out     io.WriterAt
	now     time.Time
	buf     []byte
	changed bool
	grown   bool
}

// Edit opens a filesystem for editing. Every timestamp written is now, unless
// the caller gives another, so equal edits to equal images give equal bytes.
func Edit(dev imagefs.Device, offset, size int64, now time.Time) (*Editor, error) {
	f, err := Open(dev, offset, size)
	if err != nil {
		return nil, err
	}
	switch {
	case f.Fault() != "":
		return nil, fmt.Errorf("cannot edit an ext4 filesystem that %s: repair it with e2fsck -f first", f.Fault())
	case !f.has(extents):
		return nil, errors.New("cannot edit an ext2 or ext3 filesystem: turn on extents with tune2fs -O extent first")
	}
	if err := f.refuseFeatures("edit", editable); err != nil {
		return nil, err
	}
	return &Editor{FS: f, out: dev, now: now, buf: make([]byte, chunkSize)}, nil
}

// Flush writes the superblock, and after growth the backups too. It does not
// sync the device. Editing may go on afterwards.
func (e *Editor) Flush() error {
	if !e.changed {
		return nil
	}
	e.sized(sbFreeBlocks).set(e.super, e.freeBlocks)
	sbFreeInodes.set(e.super, e.freeInodes)
	sbWriteTime.set(e.super, max(0, e.now.Unix()))
	for n := int64(1); e.grown && n < e.groups(); n++ {
		if err := e.writeBackup(n); err != nil {
			return err
		}
	}
	if err := e.writeSuper(e.super, superOffset); err != nil {
		return err
	}
	e.changed, e.grown = false, false
	return nil
}

func (e *Editor) writeSuper(sb []byte, at int64) error {
	if e.has(metadataCsum) {
		sbChecksum.set(sb, superChecksum(sb))
	}
	return e.writeAt(sb, at)
}

// writeBackup renews whatever copies of the superblock and descriptors group n has.
func (e *Editor) writeBackup(n int64) error {
	start, copies := e.span(n).start, e.descCopies(e.geometry, n)
	for i := range copies.count {
		b, err := e.readBlock(e.descBlock(copies.start + i))
		if err != nil {
			return err
		}
		if err := e.writeBlock(start+e.superBlocks(n)+i, b); err != nil {
			return err
		}
	}
	if e.superBlocks(n) == 0 {
		return nil
	}
	sb := slices.Clone(e.super)
	sbGroupNumber.set(sb, min(n, 0xFFFF))
	sbState.set(sb, 0) // so that a recovery from a backup checks everything
	return e.writeSuper(sb, start*e.blockSize)
}

func (e *Editor) writeAt(p []byte, at int64) error {
	if at < superOffset || at > e.Size()-int64(len(p)) {
		return corrupt("byte %d is outside it", at) // and may be another partition's
	}
	e.changed = true
	if _, err := e.out.WriteAt(p, e.offset+at); err != nil {
		return fmt.Errorf("write byte %d of the filesystem: %w", at, err)
	}
	return nil
}

func (e *Editor) writeBlock(n int64, b []byte) error { return e.writeAt(b, n*e.blockSize) }

// inChunks calls do for each piece of r, with a buffer of that size and its offset.
func (e *Editor) inChunks(r run, do func(p []byte, at int64) error) error {
	for at, end := r.start*e.blockSize, r.end()*e.blockSize; at < end; at += chunkSize {
		if err := do(e.buf[:min(chunkSize, end-at)], at); err != nil {
			return err
		}
	}
	return nil
}

// zero clears blocks. It leaves alone what is zero already, which keeps a sparse image sparse.
func (e *Editor) zero(r run) error {
	return e.inChunks(r, func(p []byte, at int64) error {
		if err := e.readAt(p, at); err != nil || sparse.IsZero(p) {
			return err
		}
		clear(p)
		return e.writeAt(p, at)
	})
}

// store gives in new blocks that hold the size bytes of r. It frees no old block.
func (e *Editor) store(in *inode, r io.Reader, size int64) error {
	m, err := e.remap(in, nil, ceilDiv(size, e.blockSize))
	if err != nil {
		return err
	}
	in.set(inSize, size)
	if size >= 1<<31 {
		e.featureBits().fill(run{int64(largeFile), 1}, true)
	}
	left := size
	for _, x := range m.extents {
		err := e.inChunks(x.run, func(p []byte, at int64) error {
			n, err := io.ReadFull(r, p[:min(left, int64(len(p)))])
			left -= int64(n)
			if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
				return fmt.Errorf("the content ends after %d of %d bytes: %w", size-left, size, io.ErrUnexpectedEOF)
			} else if err != nil {
				return err
			}
			clear(p[n:])
			return e.writeAt(p, at)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// undone returns err, unless cleaning up after it failed too. That error then
// leads, since a caller must not take the filesystem for intact and try again.
func undone(err, cleanup error) error {
	if cleanup != nil {
		return fmt.Errorf("%w (while undoing a change that failed with: %s)", cleanup, err.Error())
	}
	return err
}
