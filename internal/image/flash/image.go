package flash

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/prole-image/prole-image/internal/image/base"
	"github.com/prole-image/prole-image/internal/image/disk"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

const (
	sector = 512
	// block is the unit in which the image is written or skipped, and the alignment that direct I/O wants of memory.
	block = 4096
	// edge is how much of each end of a disk may hold a partition table, or the mark of a filesystem or an array.
	edge = 1 << 20
	// windowSize is the unit of reading. It is that of the builder's compressed parts.
	windowSize = 2 << 20
)

// span is a stretch of a disk's bytes.
type span struct{ start, end int64 }

func (s span) length() int64 { return s.end - s.start }

// within returns the part of s that is in other, which may have no length.
func (s span) within(other span) span {
	start := max(s.start, other.start)
	return span{start, max(start, min(s.end, other.end))}
}

func roundDown(n, unit int64) int64 { return n - n%unit }
func roundUp(n, unit int64) int64   { return roundDown(n+unit-1, unit) }

type Image struct {
	Path string
	// Size is the image's, and Used how much of that is written.
	Size, Used int64
	// Least is what a target must hold: the partitions and their tables.
	Least int64

	source *base.Base
	data   *io.SectionReader
	info   fs.FileInfo
	// head is the first edge, which is written last.
	head []byte
	// body is what is in use after the head, grouped by the window that it is in.
	body [][]span
	gpt  *gpt // nil for an MBR
	name nameFile
}

// OpenImage finds which blocks of an image are in use. It asks the filesystems
// in it and no block map, which is stale once the image has been edited, and
// which other tools make from the holes of a file. progress may be nil; it shows
// the unpacking of an image that another tool compressed.
func OpenImage(ctx context.Context, path string, progress download.Progress) (*Image, error) {
	const nameOne = "name an image that `prole-image build` wrote"
	if err := Supported(); err != nil {
		return nil, err
	}
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, hint.With(fmt.Errorf("open image %s: %w", path, hint.Cause(err)), nameOne)
	case !info.Mode().IsRegular():
		return nil, hint.Usage(hint.With(fmt.Errorf("the image %s is not a file", path),
			"name the image first and the device after it"))
	}
	im := &Image{Path: path, info: info}
	im.source, err = base.Open(path, nil)
	if err != nil {
		if errors.Is(err, fs.ErrPermission) {
			return nil, hint.With(err, "an image is readable only by whoever built it; run this with sudo")
		}
		return nil, hint.With(err, nameOne)
	}
	im.source.Progress = progress
	im.data, err = im.source.View(ctx)
	if err == nil {
		err = hint.With(im.survey(), nameOne+"; if this is one, copy it or build it again")
	}
	if err != nil {
		_ = im.Close()
		return nil, err
	}
	return im, nil
}

func (im *Image) Close() error { return im.source.Close() }

func (im *Image) survey() error {
	used, err := disk.InUse(im.data)
	if err != nil {
		return im.readError(err)
	}
	im.Size = roundUp(im.data.Size(), sector)
	im.head = make([]byte, min(edge, im.Size))
	if err := im.read(im.head, 0); err != nil {
		return err
	}
	im.gpt, err = readGPT(im.head, im.Size)
	if err != nil {
		return im.readError(err)
	}
	partitions, err := disk.Contents(im.data)
	if err != nil {
		return im.readError(err)
	}
	im.name = im.findName(partitions)
	im.Least = int64(len(im.head))
	for _, p := range partitions {
		if p.Number > 0 {
			im.Least = max(im.Least, p.Offset+p.Size)
		}
	}
	if im.gpt != nil {
		im.Least = min(im.Least+im.gpt.backup.length(), im.Size)
	}
	im.Used = int64(len(im.head))
	covered := int64(edge)
	for _, r := range used {
		wanted := span{max(covered, roundDown(r.Offset, block)), roundUp(r.End(), block)}
		for at := wanted.start; at < wanted.end; at = covered {
			covered = min(wanted.end, roundDown(at, windowSize)+windowSize)
			im.addToBody(span{at, covered})
		}
	}
	return nil
}

// addToBody takes spans in order, each inside one window.
func (im *Image) addToBody(s span) {
	im.Used += s.length()
	last := len(im.body) - 1
	if last < 0 || im.body[last][0].start < roundDown(s.start, windowSize) {
		im.body = append(im.body, []span{s})
	} else if before := &im.body[last][len(im.body[last])-1]; before.end == s.start {
		before.end = s.end
	} else {
		im.body[last] = append(im.body[last], s)
	}
}

// read fills p with the image as the body has it: with a ragged last block
// padded, and without the backup GPT, whose place depends on the target.
func (im *Image) read(p []byte, at int64) error {
	stored := min(int64(len(p)), im.data.Size()-at)
	if n, err := im.data.ReadAt(p[:stored], at); int64(n) < stored {
		if errors.Is(err, io.EOF) {
			return im.changed()
		}
		return hint.With(im.readError(hint.Cause(err)), "copy the image or build it again, and flash that")
	}
	clear(p[stored:])
	if im.gpt != nil {
		if s := im.gpt.backup.within(span{at, at + int64(len(p))}); s.length() > 0 {
			clear(p[s.start-at : s.end-at])
		}
	}
	return nil
}

// checkUnchanged fails if the file has been written to since it was opened. A
// new build replaces the name and not the file, and so does no harm.
func (im *Image) checkUnchanged() error {
	now, err := os.Stat(im.Path)
	if err == nil && os.SameFile(now, im.info) &&
		(now.Size() != im.info.Size() || !now.ModTime().Equal(im.info.ModTime())) {
		return im.changed()
	}
	return nil
}

func (im *Image) changed() error {
	return hint.With(im.readError(errors.New("it changed while it was being read")),
		"wait until nothing writes to it, and flash again")
}

func (im *Image) readError(err error) error { return fmt.Errorf("read image %s: %w", im.Path, err) }
