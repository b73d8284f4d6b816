package base

import (
	"bufio"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"os/exec"
	"slices"
	"sync"

	"github.com/mikelolasagasti/xz"
	"golang.org/x/sync/errgroup"

	"github.com/prole-image/prole-image/internal/lib/hint"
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
	job := &xzJob{src: src, out: out}
	if path, err := exec.LookPath("xz"); err == nil {
		job.program = path
	}
	// The index is at the end, so a download goes by the blocks' own headers for as long as it can.
	var done []xzBlock
	if src.arriving != nil {
		first, err := readXZBlockHeader(src.file, xzEdgeSize)
		switch {
		case err != nil:
			return 0, err
		case first.dictionary > maxWindow:
			return 0, errWindow
		case !first.statesSizes():
			return job.newWorker().unpackWhole(ctx)
		}
		done, err = job.unpack(ctx, leadingXZBlocks(src.file, first.dictionary), first.dictionary)
		if err != nil {
			return 0, err
		}
	}
	blocks, size, window, err := surveyXZ(src)
	if err != nil {
		return 0, err
	}
	if len(done) > len(blocks) || !slices.Equal(done, blocks[:len(done)]) {
		return 0, errXZIndex
	}
	if err := out.resize(size); err != nil {
		return 0, err
	}
	_, err = job.unpack(ctx, slices.Values(blocks[len(done):]), window)
	return size, err
}

// surveyXZ returns the blocks, the size of the image, and the largest history that a block needs.
func surveyXZ(src *source) (blocks []xzBlock, size, window int64, err error) {
	end, err := src.end()
	if err == nil {
		blocks, size, err = readXZIndex(src, end)
	}
	if err != nil {
		return nil, 0, 0, err
	}
	for _, b := range blocks {
		header, err := readXZBlockHeader(src.file, b.at)
		if err != nil {
			return nil, 0, 0, err
		}
		window = max(window, header.dictionary)
	}
	if window > maxWindow {
		return nil, 0, 0, errWindow
	}
	return blocks, size, window, nil
}

// unpack decodes blocks that make do with this window, and lists them.
func (j *xzJob) unpack(ctx context.Context, blocks iter.Seq[xzBlock], window int64) (done []xzBlock, err error) {
	// A worker's buffers are made when it first has work.
	idle := make(chan *xzWorker, workers(window))
	for range cap(idle) {
		idle <- nil
	}
	group, running := errgroup.WithContext(ctx)
	for b := range blocks {
		w := <-idle
		if running.Err() != nil {
			break
		}
		if w == nil {
			w = j.newWorker()
		}
		done = append(done, b)
		group.Go(func() error {
			defer func() { idle <- w }()
			return w.unpack(running, b)
		})
	}
	return done, cmp.Or(group.Wait(), ctx.Err())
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

func (j *xzJob) newWorker() *xzWorker { return &xzWorker{j, newXZDecoder(), make([]byte, chunkSize)} }

// unpackWhole decodes the file from start to end, and returns the size of the image.
func (w *xzWorker) unpackWhole(ctx context.Context) (size int64, err error) {
	open := func() io.Reader { return buffered(w.src.whole()) }
	err = w.decode(ctx, open, true, func(r io.Reader) (err error) {
		size, err = unpackStream(ctx, r, w.out)
		return err
	})
	return size, err
}

func (w *xzWorker) unpack(ctx context.Context, b xzBlock) error {
	if b.packed > b.size/blankRatio {
		_, err := w.decodeBlock(ctx, b)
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
	empty, err := w.decodeBlock(ctx, b)
	if empty && err == nil {
		w.blank.Store(digest, true)
	}
	return err
}

func (w *xzWorker) decodeBlock(ctx context.Context, b xzBlock) (empty bool, err error) {
	open := func() io.Reader { return w.open(w.src, b) }
	err = w.decode(ctx, open, b.size >= minForProgram, func(r io.Reader) (err error) {
		empty, err = w.pour(ctx, r, b)
		return err
	})
	return empty, err
}

// decode hands take the content of the xz file that open returns.
func (w *xzWorker) decode(ctx context.Context, open func() io.Reader, large bool, take func(io.Reader) error) error {
	if w.program != "" && large {
		if err := w.decodeByProgram(ctx, open(), take); !errors.Is(err, errNoOutput) {
			return err
		}
	}
	err := w.decoder.Reset(open())
	if err == nil {
		err = take(w.decoder)
	}
	if errors.Is(err, xz.ErrOptions) || errors.Is(err, xz.ErrUnsupportedCheck) {
		return hint.With(errors.New("it was packed with options that need a recent xz"), "install xz, or "+unpackHint)
	}
	return err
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

func (w *xzWorker) decodeByProgram(ctx context.Context, packed io.Reader, take func(io.Reader) error) error {
	output, pipe, err := os.Pipe()
	if err != nil {
		return errNoOutput
	}
	defer output.Close()
	widen(pipe)
	cmd := exec.CommandContext(ctx, w.program, "-dc")
	// The user's own settings would apply to this run too.
	cmd.Env = append(os.Environ(), fmt.Sprintf("XZ_OPT=-T1 -M%d", maxWindow+decoderOverhead), "XZ_DEFAULTS=")
	cmd.Stdin, cmd.Stdout = packed, pipe
	err = cmd.Start()
	_ = pipe.Close()
	if err != nil {
		return errNoOutput
	}
	// Reads larger than this buffer go straight past it.
	decoded := bufio.NewReaderSize(output, 16)
	err = errNoOutput
	if first, _ := decoded.Peek(1); len(first) > 0 {
		err = take(decoded)
	}
	_ = output.Close() // ends the program, if it has more to write
	if waitErr := cmd.Wait(); waitErr != nil && (err == nil || errors.Is(err, errXZSize)) {
		return fmt.Errorf("%s failed: %w", w.program, waitErr)
	}
	return err
}
