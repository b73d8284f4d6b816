// Package base turns what --base names into the bytes of a raw disk image.
//
// A base may be raw, xz, gzip, zstd, zip or qcow2, whatever its name. It is only
// ever read. A packed base is unpacked once, into the cache, and copied from
// there afterwards. One that is downloaded is unpacked as it arrives.
package base

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/sparse"
)

// MaxSize is the largest base, once unpacked.
const MaxSize = 128 << 30

const kindUnpacked = "unpacked"

// Base is an open base image. It is not for concurrent use.
type Base struct {
	// Name is for the user: the file's path, or its URL without credentials.
	Name string
	// Path is the local file, in whatever format it came.
	Path string
	// Progress, if set, shows unpacking.
	Progress download.Progress

	file *os.File
	size int64
	// arriving takes the place of file for a download that is under way.
	arriving *download.Arriving
	// format names the container, and is "" for a raw image.
	format string
	cache  *download.Cache
	// sum is known for a download.
	sum download.Sum
	// raw is the raw image once there is one: file itself, a cache entry or a temporary file.
	raw *os.File
	// filled is the file that was given the raw image during the download, if any.
	filled *os.File
	// temporary is the name of a temporary file that could not be removed while open.
	temporary string
}

// Sum is the checksum of a download, as the lock pins it. It is empty for a local file.
func (b *Base) Sum() download.Sum { return b.sum }

// Open opens a local file. With a nil cache, a packed image is unpacked to a
// temporary file that only the user can read, and which is gone after Close.
func Open(path string, cache *download.Cache) (*Base, error) {
	return open(path, path, cache)
}

func open(path, name string, cache *download.Cache) (*Base, error) {
	b := &Base{Name: name, Path: path, cache: cache}
	if err := b.open(); err != nil {
		_ = b.Close()
		return nil, fmt.Errorf("open image %s: %w", name, err)
	}
	return b, nil
}

func (b *Base) open() error {
	// Opening a named pipe would wait for ever, so look first.
	info, err := os.Stat(b.Path)
	if err != nil {
		return hint.Cause(err)
	}
	if !info.Mode().IsRegular() {
		return hint.With(errors.New("it is not a regular file"), "name a disk image; copy a device or pipe to a file")
	}
	b.size = info.Size()
	if b.size > MaxSize {
		return errTooLarge
	}
	b.file, err = os.Open(b.Path)
	if err != nil {
		return hint.Cause(err)
	}
	head := make([]byte, headSize)
	n, err := b.file.ReadAt(head, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return hint.Cause(err)
	}
	b.format = containerOf(head[:n])
	if unpackers[b.format] != nil {
		return nil
	}
	b.raw = b.file
	return checkRaw(head[:n], "is")
}

// Close releases the files, and removes a temporary one.
func (b *Base) Close() error {
	var err error
	if b.raw != nil && b.raw != b.file {
		err = b.raw.Close()
	}
	if b.file != nil {
		err = errors.Join(err, b.file.Close())
	}
	if b.temporary != "" {
		err = errors.Join(err, os.Remove(b.temporary))
	}
	b.raw, b.file, b.temporary = nil, nil, ""
	return err
}

// Raw returns the raw image, for reading only, and good until Close.
func (b *Base) Raw(ctx context.Context) (*os.File, error) {
	if _, err := b.prepare(ctx, nil); err != nil {
		return nil, b.failed(ctx, "unpack", err)
	}
	return b.raw, nil
}

// CopyTo makes dst, a file other than the base, hold the raw image and nothing else, with holes for
// zeros. It starts writing dst to disk but does not wait for that. On a first build it is quicker to
// call CopyTo without Raw before it, since one pass then fills both dst and the cache.
func (b *Base) CopyTo(ctx context.Context, dst *os.File) error {
	if dst == b.filled {
		return nil
	}
	if err := dst.Truncate(0); err != nil {
		return b.failed(ctx, "copy", writeError{err})
	}
	filled, err := b.prepare(ctx, dst)
	if err != nil {
		return b.failed(ctx, "unpack", err)
	}
	if !filled {
		if err := copyRaw(ctx, dst, b.raw, b.raw != b.file); err != nil {
			return b.failed(ctx, "copy", err)
		}
	}
	return nil
}

// prepare sets b.raw. If that takes unpacking, it may fill dst on the way.
func (b *Base) prepare(ctx context.Context, dst *os.File) (filled bool, err error) {
	switch {
	case b.raw != nil:
		return false, nil
	case b.cache == nil:
		return false, b.unpackTemporary(ctx)
	}
	key, label, err := b.identity(ctx)
	if err != nil {
		return false, err
	}
	path, err := b.cache.Entry(ctx, kindUnpacked, key, label, func(path string) error {
		if b.sum == "" {
			// What an earlier version of this file unpacked to is of no more use.
			if err := b.cache.Supersede(kindUnpacked, key, label); err != nil {
				return err
			}
		}
		filled, err = b.unpackEntry(ctx, path, dst)
		if err != nil {
			return err
		}
		after, _, err := b.identity(ctx)
		if err == nil && after != key {
			return errChanged
		}
		return err
	})
	if err != nil {
		return false, err
	}
	b.raw, err = os.Open(path)
	return filled, err
}

func (b *Base) unpackEntry(ctx context.Context, path string, dst *os.File) (filled bool, err error) {
	entry, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return false, writeError{err}
	}
	targets := []*os.File{entry}
	// Cloning the empty file shows whether dst can have the full one for nothing.
	filled = dst != nil && !clone(dst, entry)
	if filled {
		targets = append(targets, dst)
	}
	err = b.unpack(ctx, targets...)
	if closeErr := entry.Close(); err == nil && closeErr != nil {
		err = writeError{closeErr}
	}
	return filled, err
}

func (b *Base) unpackTemporary(ctx context.Context) error {
	f, err := os.CreateTemp("", "prole-image-*.img")
	if err != nil {
		return hint.With(err, "set TMPDIR to a directory that you can write to")
	}
	// Without a name it cannot outlive a crash. Windows keeps the name until it is closed.
	if err := os.Remove(f.Name()); err != nil {
		b.temporary = f.Name()
	}
	if err := b.unpack(ctx, f); err != nil {
		_ = f.Close()
		return err
	}
	b.raw = f
	return nil
}

// identity names the content for the cache. A local file is read whole, since
// times and inode numbers can stay the same across a change. Two CRCs are enough
// to tell versions of one path apart, and processors compute them at memory speed.
func (b *Base) identity(ctx context.Context) (key, label string, err error) {
	if b.sum != "" {
		return string(b.sum), b.Name, nil
	}
	label, err = filepath.Abs(b.Path)
	if err != nil {
		return "", "", err
	}
	ieee, castagnoli := crc32.NewIEEE(), crc32.New(crc32.MakeTable(crc32.Castagnoli))
	src := &source{ctx: ctx, file: b.file, size: MaxSize, meter: &download.Meter{}}
	n, err := io.CopyBuffer(io.MultiWriter(ieee, castagnoli), src.whole(), make([]byte, 256<<10))
	return fmt.Sprintf("%s %d %08x%08x", label, n, ieee.Sum32(), castagnoli.Sum32()), label, err
}

func (b *Base) failed(ctx context.Context, action string, err error) error {
	_, writing := errors.AsType[writeError](err)
	switch {
	case ctx.Err() != nil:
		err = ctx.Err()
	case writing && errors.Is(err, syscall.EFBIG):
		err = hint.With(err, "that filesystem cannot hold so large a file; FAT32 stops at 4 GiB")
	case writing:
		err = hint.With(err, "check the free space there; `prole-image cache prune` empties the cache")
	}
	return fmt.Errorf("%s image %s: %w", action, b.Name, err)
}

// copyRaw copies a raw image into the empty dst: by sharing its blocks where the
// filesystem can, and otherwise by copying all but its holes. If src is known to
// have holes for all its zeros, the kernel can do that without our looking.
func copyRaw(ctx context.Context, dst, src *os.File, hasHoles bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	before, err := src.Stat()
	if err != nil {
		return err
	}
	if clone(dst, src) {
		return nil
	}
	out := newSink(dst)
	defer out.stop()
	size := before.Size()
	if err := out.resize(size); err != nil {
		return err
	}
	buf := make([]byte, chunkSize)
	for start, end := range sparse.Data(src, 0, size) {
		for hasHoles && start < end && ctx.Err() == nil {
			n := copyRange(dst, src, start, min(end-start, flushEvery))
			// The plain way below takes over from a failure, and can name its cause.
			start, hasHoles = start+n, n > 0
			out.wrote(n)
		}
		if _, _, err := out.pour(ctx, io.NewSectionReader(src, start, end-start), start, buf); err != nil {
			return err
		}
	}
	after, err := src.Stat()
	if err == nil && (after.Size() != size || !after.ModTime().Equal(before.ModTime())) {
		return errChanged
	}
	return err
}

var errChanged = hint.With(errors.New("it changed while it was being read"),
	"wait until nothing writes to it, and try again")
