package base

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"

	"github.com/mikelolasagasti/xz"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/parallel"
)

const (
	// A block that packs this well may be nothing but zeros.
	blankRatio = 2000
	// minForProgram is the size of block from which starting xz is worth its cost.
	minForProgram = 1 << 20
)

// xzJob is the decoding of one file, by several workers that each take the next block.
type xzJob struct {
	src *source
	out *sink
	// program is the system's xz, or "". It is much faster than the decoder in Go.
	program string
	// blank holds the digests of blocks that came out as zeros. Most of an image is
	// free space, whose blocks are all the same bytes, so one is decoded for all.
	blank sync.Map
}

func unpackXZ(ctx context.Context, src *source, out *sink) (int64, error) {
	blocks, size, err := readXZIndex(src, src.size)
	if err != nil {
		return 0, err
	}
	var window int64
	for _, b := range blocks {
		dictionary, err := b.dictionary(src.file)
		if err != nil {
			return 0, err
		}
		window = max(window, dictionary)
	}
	if window > maxWindow {
		return 0, errWindow
	}
	if err := out.resize(size); err != nil {
		return 0, err
	}

	job := &xzJob{src: src, out: out}
	if path, err := exec.LookPath("xz"); err == nil {
		job.program = path
	}
	newWorker := func() *xzWorker { return &xzWorker{job, newXZDecoder(), make([]byte, chunkSize)} }
	unpack := func(ctx context.Context, w *xzWorker, i int) error { return w.unpack(ctx, blocks[i]) }
	return size, parallel.Each(ctx, workers(window), len(blocks), newWorker, unpack)
}

// xzDecoder keeps its buffers and its history from block to block.
type xzDecoder struct {
	in      *bufio.Reader
	decoder *xz.Reader
}

func newXZDecoder() *xzDecoder {
	decoder, _ := xz.NewReader(nil, maxWindow) // with nothing to read, it cannot fail
	return &xzDecoder{buffered(nil), decoder}
}

// open returns a block of the file as an xz file of its own.
func (d *xzDecoder) open(file io.ReaderAt, b xzBlock) io.Reader {
	d.in.Reset(io.NewSectionReader(file, b.at, padded(b.packed)))
	return b.stream(d.in)
}

type xzWorker struct {
	*xzJob
	*xzDecoder
	buf []byte
}

func (w *xzWorker) unpack(ctx context.Context, b xzBlock) error {
	if b.packed > b.size/blankRatio {
		_, err := w.decode(ctx, b)
		return err
	}
	h := sha256.New()
	if _, err := io.CopyBuffer(h, w.open(w.src, b), w.buf); err != nil {
		return err
	}
	digest := string(h.Sum(nil))
	if _, known := w.blank.Load(digest); known {
		return nil
	}
	empty, err := w.decode(ctx, b)
	if empty && err == nil {
		w.blank.Store(digest, true)
	}
	return err
}

func (w *xzWorker) decode(ctx context.Context, b xzBlock) (empty bool, err error) {
	if w.program != "" && b.size >= minForProgram {
		if empty, err := w.decodeByProgram(ctx, b); !errors.Is(err, errNoOutput) {
			return empty, err
		}
	}
	err = w.decoder.Reset(w.open(w.src, b))
	if err == nil {
		empty, err = w.pour(ctx, w.decoder, b)
	}
	if errors.Is(err, xz.ErrOptions) || errors.Is(err, xz.ErrUnsupportedCheck) {
		return false, hint.With(errors.New("it was packed with options that need a recent xz"),
			"install xz, or "+unpackHint)
	}
	return empty, err
}

var (
	errXZSize = errors.New("a block is not of the size that the index gives")
	// errNoOutput may be the program's own fault, and nothing has been written.
	errNoOutput = errors.New("xz gave no output")
)

// pour writes the block and never beyond it. Reading on to the end makes the
// decoder compare the checksum.
func (w *xzWorker) pour(ctx context.Context, r io.Reader, b xzBlock) (empty bool, err error) {
	n, empty, err := w.out.pour(ctx, io.LimitReader(r, b.size), b.off, w.buf)
	if err != nil {
		return false, err
	}
	extra, err := io.Copy(io.Discard, io.LimitReader(r, 1))
	if err == nil && n+extra != b.size {
		err = errXZSize
	}
	return empty, err
}

func (w *xzWorker) decodeByProgram(ctx context.Context, b xzBlock) (empty bool, err error) {
	output, pipe, err := os.Pipe()
	if err != nil {
		return false, errNoOutput
	}
	defer output.Close()
	widen(pipe)
	cmd := exec.CommandContext(ctx, w.program, "-dc")
	// The user's own settings would apply to this run too.
	cmd.Env = append(os.Environ(), "XZ_OPT=-T1", "XZ_DEFAULTS=")
	cmd.Stdin, cmd.Stdout = w.open(w.src, b), pipe
	err = cmd.Start()
	_ = pipe.Close()
	if err != nil {
		return false, errNoOutput
	}
	// Reads larger than this buffer go straight past it.
	decoded := bufio.NewReaderSize(output, 16)
	err = errNoOutput
	if first, _ := decoded.Peek(1); len(first) > 0 {
		empty, err = w.pour(ctx, decoded, b)
	}
	_ = output.Close() // ends the program, if it has more to write
	if waitErr := cmd.Wait(); waitErr != nil && (err == nil || errors.Is(err, errXZSize)) {
		return false, fmt.Errorf("%s failed on the block at byte %d: %w", w.program, b.at, waitErr)
	}
	return empty, err
}
