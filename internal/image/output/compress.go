package output

import (
	"context"
	"io"
	"runtime"
	"sync"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sync/errgroup"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/sparse"
)

// Chunks are compressed apart from each other, so the bytes do not depend on the
// number of workers. The two limits together bound memory.
const (
	chunkSize  = 2 << 20
	maxWorkers = 4
)

// packer returns the compressed form of a chunk, in the memory of the empty dst if that is enough.
type packer func(dst, chunk []byte) ([]byte, error)

// format is a container of compressed chunks.
type format interface {
	header() []byte
	// newPacker returns a packer for one goroutine.
	newPacker() (packer, error)
	// written is told of each packed chunk, in order.
	written(packed []byte)
	trailer() []byte
}

// zstdFormat is a frame for each chunk; decoders join them.
type zstdFormat struct{}

func (zstdFormat) header() []byte  { return nil }
func (zstdFormat) written([]byte)  {}
func (zstdFormat) trailer() []byte { return nil }

func (zstdFormat) newPacker() (packer, error) {
	enc, err := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(chunkSize),
		zstd.WithLowerEncoderMem(true))
	return func(dst, chunk []byte) ([]byte, error) { return enc.EncodeAll(chunk, dst), nil }, err
}

func compress(ctx context.Context, w io.Writer, src *source, f format, m *download.Meter) error {
	if _, err := w.Write(f.header()); err != nil {
		return err
	}
	// Most of an image is empty, and all empty chunks pack alike.
	packedZeros := sync.OnceValues(func() ([]byte, error) {
		pack, err := f.newPacker()
		if err != nil {
			return nil, err
		}
		return pack(nil, make([]byte, chunkSize))
	})

	// The workers take chunks in rotation, and pass the right to write around the same ring.
	turns := make([]chan struct{}, min(runtime.GOMAXPROCS(0), maxWorkers))
	for i := range turns {
		turns[i] = make(chan struct{}, 1)
	}
	turns[0] <- struct{}{}
	g, ctx := errgroup.WithContext(ctx)
	for i := range turns {
		g.Go(func() error {
			pack, err := f.newPacker()
			if err != nil {
				return err
			}
			c := chunker{src: src, pack: pack, packedZeros: packedZeros, plain: make([]byte, chunkSize)}
			for at := int64(i) * chunkSize; at < src.size; at += int64(len(turns)) * chunkSize {
				r := sparse.Range{Offset: at, Length: min(chunkSize, src.size-at)}
				packed, err := c.packRange(r)
				if err != nil {
					return err
				}
				select {
				case <-turns[i]:
				case <-ctx.Done():
				}
				if err := context.Cause(ctx); err != nil {
					return err
				}
				if _, err := w.Write(packed); err != nil {
					return err
				}
				f.written(packed)
				m.Add(r.Length)
				turns[(i+1)%len(turns)] <- struct{}{}
			}
			return nil
		})
	}
	if err := g.Wait(); err != nil {
		return err
	}
	_, err := w.Write(f.trailer())
	return err
}

// chunker is one worker's encoder and buffers.
type chunker struct {
	src           *source
	pack          packer
	packedZeros   func() ([]byte, error)
	plain, packed []byte
}

// packRange returns bytes that are good until the next call.
func (c *chunker) packRange(r sparse.Range) (_ []byte, err error) {
	if r.Length == chunkSize && c.src.isHole(r) {
		return c.packedZeros()
	}
	plain := c.plain[:r.Length]
	if err := c.src.read(plain, r.Offset); err != nil {
		return nil, err
	}
	if len(plain) == chunkSize && sparse.IsZero(plain) {
		return c.packedZeros()
	}
	c.packed, err = c.pack(c.packed[:0], plain)
	return c.packed, err
}
