package base

import (
	"archive/zip"
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/klauspost/compress/flate"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// These formats can be decoded only from start to end.

func unpackStream(ctx context.Context, r io.Reader, out *sink) (int64, error) {
	n, _, err := out.pour(ctx, r, 0, make([]byte, chunkSize))
	return n, err
}

func buffered(r io.Reader) *bufio.Reader { return bufio.NewReaderSize(r, chunkSize) }

func unpackGzip(ctx context.Context, src *source, out *sink) (int64, error) {
	r, err := gzip.NewReader(buffered(src.whole()))
	if err != nil {
		return 0, err
	}
	defer r.Close()
	return unpackStream(ctx, r, out)
}

func unpackZstd(ctx context.Context, src *source, out *sink) (int64, error) {
	in := buffered(src.whole())
	var first zstd.Header
	if head, _ := in.Peek(zstd.HeaderMaxSize); first.Decode(head) == nil && first.FrameContentSize > MaxSize {
		return 0, errTooLarge
	}
	// The quick mode holds twice the window.
	frugal := first.Skippable || first.SingleSegment || first.WindowSize > maxWindow/2
	r, err := zstd.NewReader(in, zstd.WithDecoderMaxWindow(maxWindow), zstd.WithDecoderLowmem(frugal))
	if err != nil {
		return 0, err
	}
	defer r.Close()
	n, err := unpackStream(ctx, r, out)
	if errors.Is(err, zstd.ErrWindowSizeExceeded) || errors.Is(err, zstd.ErrDecoderSizeExceeded) {
		return 0, errWindow
	}
	return n, err
}

func unpackZip(ctx context.Context, src *source, out *sink) (int64, error) {
	end, err := src.end()
	if err != nil {
		return 0, err
	}
	archive, err := zip.NewReader(src, end)
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) { // no name is used as a path
		return 0, err
	}
	archive.RegisterDecompressor(zip.Deflate, func(r io.Reader) io.ReadCloser { return flate.NewReader(buffered(r)) })
	member, err := imageIn(archive)
	if err != nil {
		return 0, hint.With(err, unpackHint)
	}
	if member.UncompressedSize64 > MaxSize {
		return 0, errTooLarge
	}
	r, err := member.Open()
	if err != nil {
		return 0, err
	}
	defer r.Close()
	return unpackStream(ctx, r, out)
}

// imageIn picks the archive's only file, or else its only one named as an image.
func imageIn(archive *zip.Reader) (*zip.File, error) {
	var files, images []*zip.File
	for _, f := range archive.File {
		// macOS adds a "._" twin of each file. What was zipped from a pipe has a pipe's mode.
		if f.Mode()&(fs.ModeDir|fs.ModeSymlink) != 0 || strings.HasPrefix(path.Base(f.Name), ".") {
			continue
		}
		files = append(files, f)
		if slices.Contains([]string{".img", ".raw"}, strings.ToLower(path.Ext(f.Name))) {
			images = append(images, f)
		}
	}
	if len(files) == 1 {
		images = files
	}
	const encrypted = 1
	switch {
	case len(images) == 0:
		return nil, fmt.Errorf("it holds %d files, and none is named .img or .raw", len(files))
	case len(images) > 1:
		return nil, fmt.Errorf("it holds %d disk images, among them %q and %q",
			len(images), images[0].Name, images[1].Name)
	case images[0].Flags&encrypted != 0:
		return nil, errors.New("it is encrypted")
	case images[0].Method != zip.Store && images[0].Method != zip.Deflate:
		return nil, fmt.Errorf("it uses zip method %d, and only stored or deflated files can be read", images[0].Method)
	}
	return images[0], nil
}

const (
	// holeSize is the unit in which zeros are left out. Every format gives the same holes.
	holeSize = 4096
	// flushEvery is how much may be written before the disk is told to start on it.
	flushEvery = 16 << 20
)

var zeros [holeSize]byte

// writeError is a fault of the place being written to, not of the base.
type writeError struct{ error }

func (w writeError) Unwrap() error { return w.error }

// sink writes one image into files that start empty, and leaves out the zeros.
// Several goroutines may write different parts at once.
type sink struct {
	files   []*os.File
	written atomic.Int64
	flush   chan struct{}
	flusher sync.WaitGroup
}

// newSink starts a sink, which the caller must stop. The disk is kept busy
// meanwhile, so that little is left for the final sync.
func newSink(files ...*os.File) *sink {
	s := &sink{files: files, flush: make(chan struct{}, 1)}
	for _, f := range files {
		allowHoles(f)
	}
	s.flusher.Go(func() {
		for range s.flush {
			for _, f := range files {
				startWriteback(f)
			}
		}
	})
	return s
}

func (s *sink) stop() {
	close(s.flush)
	s.flusher.Wait()
}

func (s *sink) resize(size int64) error {
	if size < 0 || size > MaxSize {
		return errTooLarge
	}
	for _, f := range s.files {
		if err := f.Truncate(size); err != nil {
			return writeError{err}
		}
	}
	return nil
}

// write puts p at off, and reports whether it was all zeros.
func (s *sink) write(p []byte, off int64) (empty bool, err error) {
	if off+int64(len(p)) > MaxSize {
		return false, errTooLarge
	}
	if off == 0 && len(p) >= headSize {
		if err := checkRaw(p[:headSize], "holds"); err != nil {
			return false, err
		}
	}
	empty = true
	for len(p) > 0 {
		skip := span(p, off, true)
		p, off = p[skip:], off+int64(skip)
		n := span(p, off, false)
		if n == 0 {
			break
		}
		for _, f := range s.files {
			if _, err := f.WriteAt(p[:n], off); err != nil {
				return false, writeError{err}
			}
		}
		s.wrote(int64(n))
		p, off, empty = p[n:], off+int64(n), false
	}
	return empty, nil
}

// span returns how much of p, which belongs at off, is blocks that all are, or all are not, zero.
func span(p []byte, off int64, zero bool) int {
	n := 0
	for n < len(p) {
		size := min(len(p)-n, holeSize-int((off+int64(n))%holeSize))
		if bytes.Equal(p[n:n+size], zeros[:size]) != zero {
			break
		}
		n += size
	}
	return n
}

func (s *sink) wrote(n int64) {
	if total := s.written.Add(n); total/flushEvery != (total-n)/flushEvery {
		select {
		case s.flush <- struct{}{}:
		default:
		}
	}
}

// pour writes all that r yields, from off on, using buf. It returns the length,
// and whether it was all zeros.
func (s *sink) pour(ctx context.Context, r io.Reader, off int64, buf []byte) (n int64, empty bool, err error) {
	for empty = true; ctx.Err() == nil; {
		got, readErr := fill(r, buf)
		if readErr != nil && !errors.Is(readErr, io.EOF) {
			return n, false, readErr
		}
		zero, err := s.write(buf[:got], off+n)
		n, empty = n+int64(got), empty && zero
		if err != nil || readErr != nil {
			return n, empty, err
		}
	}
	return n, false, ctx.Err()
}

// fill is not io.ReadFull, which drops an error that comes with the last byte, and whose
// own error for a short end is the one that decoders give for a cut file.
func fill(r io.Reader, buf []byte) (n int, err error) {
	for n < len(buf) && err == nil {
		var more int
		more, err = r.Read(buf[n:])
		n += more
	}
	return n, err
}
