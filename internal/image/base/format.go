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
	"slices"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

const (
	headSize = 512
	// chunkSize is the unit of reading and writing; it fits in a processor's cache.
	chunkSize = 256 << 10
	// maxWindow bounds the history that all decoders of one image hold together.
	// It is what xz -9 needs.
	maxWindow = 64 << 20
	// decoderOverhead is what a decoder needs beside its history.
	decoderOverhead = 2 << 20
	maxWorkers      = 8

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
	src := &source{ctx: ctx, file: b.file, size: b.size}
	if b.arriving != nil {
		src = &source{ctx: ctx, file: b.arriving, size: MaxSize, arriving: b.arriving}
	}
	src.meter = b.Progress.Meter("unpack "+path.Base(filepath.ToSlash(b.Name)), b.size)
	defer src.meter.Done()
	out := newSink(targets...)
	defer out.stop()
	size, err := unpackers[b.format](ctx, src, out)
	if err != nil {
		return explain(b.format, err)
	}
	src.meter.Add(b.size) // not every byte has to be read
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
	return max(1, min(runtime.GOMAXPROCS(0), maxWorkers, int(maxWindow/(window+decoderOverhead))))
}

// source is a packed file. Reading it moves the progress bar, and fails once ctx has ended.
type source struct {
	ctx  context.Context
	file io.ReaderAt
	// size is only a bound for a file that is arriving.
	size     int64
	arriving *download.Arriving
	meter    *download.Meter
}

// end returns the size, which for a download means waiting for all of it.
func (s *source) end() (size int64, err error) {
	if s.arriving == nil {
		return s.size, nil
	}
	size, _, err = s.arriving.Wait()
	return size, err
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

var errPartSize = errors.New("a part is not of the size that it states")

// xzParts returns a part for each block, or nil unless all of them are small.
func xzParts(r io.ReaderAt, size int64) (parts []part) {
	blocks, _, err := readXZIndex(r, size)
	if err != nil {
		return nil
	}
	for _, b := range blocks {
		if b.size > maxPart {
			return nil
		}
		parts = append(parts, part{b.off, b.size, func(dst []byte) error { return b.decodeInto(dst, r) }})
	}
	return parts
}

var xzDecoders = sync.Pool{New: func() any { return newXZDecoder() }}

func (b xzBlock) decodeInto(dst []byte, r io.ReaderAt) error {
	d := xzDecoders.Get().(*xzDecoder)
	defer xzDecoders.Put(d)
	if err := d.decoder.Reset(d.open(r, b)); err != nil {
		return err
	}
	n, err := fill(d.decoder, dst)
	extra := 0
	if err == nil {
		// Reading on to the end makes the decoder compare the checksum.
		extra, err = fill(d.decoder, make([]byte, 1))
	}
	switch {
	case extra > 0, errors.Is(err, io.EOF) && n < len(dst):
		return errPartSize
	case errors.Is(err, io.EOF):
		return nil
	}
	return err
}

// zstdParts returns a part for each frame, or nil unless all of them say that they are small.
func zstdParts(r io.ReaderAt, size int64) (parts []part) {
	decoder, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecoderMaxMemory(maxWindow))
	for at, off := int64(0), int64(0); at < size && err == nil; {
		packed, plain, err := measureFrame(io.NewSectionReader(r, at, size-at))
		if err != nil || len(parts) == maxXZBlocks {
			return nil
		}
		frame := io.NewSectionReader(r, at, packed)
		parts = append(parts, part{off, plain, func(dst []byte) error { return decodeFrame(decoder, dst, frame) }})
		at, off = at+packed, off+plain
		if off > MaxSize {
			return nil
		}
	}
	return parts
}

// measureFrame steps over the blocks of the frame that r starts with. See RFC 8878, section 3.1.1.
func measureFrame(r *io.SectionReader) (packed, plain int64, err error) {
	const blockHeader, runLength, checksum = 3, 1, 4
	var buf [zstd.HeaderMaxSize]byte
	var header zstd.Header
	n, _ := r.ReadAt(buf[:], 0) // a frame may be shorter than the longest header
	if err := header.Decode(buf[:n]); err != nil {
		return 0, 0, err
	}
	if !header.HasFCS || header.FrameContentSize > maxPart {
		return 0, 0, errPartSize
	}
	packed = int64(header.HeaderSize)
	for last := false; !last && packed <= 2*maxPart; {
		if _, err := r.ReadAt(buf[:blockHeader], packed); err != nil {
			return 0, 0, err
		}
		bits := int64(buf[0]) | int64(buf[1])<<8 | int64(buf[2])<<16
		length := bits >> 3
		if bits>>1&3 == runLength {
			length = 1
		}
		packed, last = packed+blockHeader+length, bits&1 != 0
	}
	if header.HasCheckSum {
		packed += checksum
	}
	if packed > min(2*maxPart, r.Size()) {
		return 0, 0, errPartSize
	}
	return packed, int64(header.FrameContentSize), nil
}

var frameBuffers = sync.Pool{New: func() any { return new([]byte) }}

func decodeFrame(decoder *zstd.Decoder, dst []byte, frame *io.SectionReader) error {
	packed := frameBuffers.Get().(*[]byte)
	defer frameBuffers.Put(packed)
	*packed = slices.Grow((*packed)[:0], int(frame.Size()))[:frame.Size()]
	if _, err := frame.ReadAt(*packed, 0); err != nil {
		return err
	}
	// The decoder may scribble on spare capacity, which is the caller's.
	plain, err := decoder.DecodeAll(*packed, dst[:0:len(dst)])
	if err == nil && len(plain) != len(dst) {
		return errPartSize
	}
	copy(dst, plain) // nothing moves, unless the decoder took new memory
	return err
}
