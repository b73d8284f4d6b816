package base

import (
	"archive/zip"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"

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
	archive, err := zip.NewReader(src, src.size)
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
