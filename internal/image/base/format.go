package base

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"runtime"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

const (
	headSize = 512
	// chunkSize is the unit of reading and writing; it fits in a processor's cache.
	chunkSize = 256 << 10
	// maxWindow bounds the history that all decoders of one image hold together.
	// It is what xz -9 needs.
	maxWindow  = 64 << 20
	maxWorkers = 8

	unpackHint = "unpack it yourself, and name the disk image inside"
)

var (
	errTooLarge = hint.With(fmt.Errorf("it is larger than the limit of %d GiB", MaxSize>>30),
		"use a smaller image; the root filesystem grows to fill the disk at first boot")
	errWindow = hint.With(fmt.Errorf("it needs more than the limit of %d MiB of memory to unpack", maxWindow>>20),
		unpackHint)
)

// unpackers write the image in a container to out, and return its size.
var unpackers = map[string]func(ctx context.Context, src *source, out *sink) (int64, error){
	"xz": unpackXZ, "gzip": unpackGzip, "zstd": unpackZstd, "zip": unpackZip, "qcow2": unpackQcow2,
}

// containerOf names the container that starts with head, or returns "".
func containerOf(head []byte) string {
	for _, m := range []struct {
		at          int
		magic, name string
	}{
		{0, xzMagic, "xz"}, {0, "\x1f\x8b\x08", "gzip"}, {0, "PK\x03\x04", "zip"}, {0, "PK\x05\x06", "zip"},
		// pzstd opens with a skippable frame.
		{0, "\x28\xb5\x2f\xfd", "zstd"}, {0, "\x50\x2a\x4d\x18", "zstd"},
		{257, "ustar", "tar"}, {0, "BZh", "bzip2"}, {0, "7z\xbc\xaf\x27\x1c", "7z"}, {0, "\x04\x22\x4d\x18", "lz4"},
		{0, "Rar!", "rar"}, {0, "KDMV", "vmdk"}, {0, "vhdxfile", "vhdx"}, {0, "conectix", "vhd"},
		{64, "\x7f\x10\xda\xbe", "vdi"}, {0, "QFI\xfb", "qcow2"},
	} {
		if len(head) > m.at && bytes.HasPrefix(head[m.at:], []byte(m.magic)) {
			return m.name
		}
	}
	return ""
}

// checkRaw refuses what is plainly not a disk image. The verb says whether the
// file is, or holds, the thing that starts with head.
func checkRaw(head []byte, verb string) error {
	switch name := containerOf(head); name {
	case "":
	case "qcow2", "vmdk", "vhdx", "vhd", "vdi":
		return hint.With(fmt.Errorf("it %s a %s disk, not a raw one", verb, name),
			"unpack it if it is compressed, and convert it with `qemu-img convert -O raw`")
	default:
		return hint.With(fmt.Errorf("it %s an archive (%s), not a disk image", verb, name), unpackHint)
	}
	const again = "download the image again, by its direct link"
	switch {
	case download.IsHTML(head):
		return hint.With(fmt.Errorf("it %s a web page, not a disk image", verb), again)
	case len(head) < headSize:
		return hint.With(fmt.Errorf("it %s only %d bytes, too few for a disk image", verb, len(head)), again)
	}
	return nil
}

// unpack writes the raw image to each of the targets, which are empty.
func (b *Base) unpack(ctx context.Context, targets ...*os.File) error {
	meter := b.Progress.Meter("unpack "+path.Base(filepath.ToSlash(b.Name)), b.size)
	defer meter.Done()
	out := newSink(targets...)
	defer out.stop()
	size, err := unpackers[b.format](ctx, &source{ctx, b.file, b.size, meter}, out)
	if err != nil {
		return explain(b.format, err)
	}
	meter.Add(b.size) // not every byte has to be read
	if size < headSize {
		return checkRaw(make([]byte, size), "holds")
	}
	return out.resize(size)
}

// explain turns a decoder's complaint into the user's terms, and leaves other errors alone.
func explain(format string, err error) error {
	_, writing := errors.AsType[writeError](err)
	_, reading := errors.AsType[*fs.PathError](err)
	if writing || reading || hint.Next(err) != "" {
		return err
	}
	return hint.With(fmt.Errorf("the %s data is cut short or damaged: %w", format, err),
		"download or copy the image again")
}

// workers returns how many decoders to run at once, each with a history of this size.
func workers(window int64) int {
	const overhead = 2 << 20
	return max(1, min(runtime.GOMAXPROCS(0), maxWorkers, int(maxWindow/(window+overhead))))
}

// source is a packed file. Reading it moves the progress bar, and fails once ctx has ended.
type source struct {
	ctx   context.Context
	file  *os.File
	size  int64
	meter *download.Meter
}

func (s *source) ReadAt(p []byte, off int64) (int, error) {
	if err := s.ctx.Err(); err != nil {
		return 0, err
	}
	// The system's error for a wild offset would pass for a fault of the disk.
	if off < 0 || off > s.size {
		return 0, io.ErrUnexpectedEOF
	}
	n, err := s.file.ReadAt(p, off)
	s.meter.Add(int64(n))
	return n, err
}

func (s *source) whole() *io.SectionReader { return io.NewSectionReader(s, 0, s.size) }
