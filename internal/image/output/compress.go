package output

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"runtime"
	"slices"
	"sync"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz/lzma"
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

const (
	xzCheckSize = 4
	xzBothSizes = 0xC0 // a block flag; with both in its header, blocks can be decoded in parallel
	xzLZMA2     = 0x21
)

// xzFlags selects CRC32 as each block's check.
var xzFlags = []byte{0, 1}

// xzFormat is one xz stream with a block for each chunk. The library's own
// container can neither be fed from several goroutines nor reuse a block.
type xzFormat struct {
	blocks uint64
	index  []byte
}

func appendCRC(dst, of []byte) []byte {
	return binary.LittleEndian.AppendUint32(dst, crc32.ChecksumIEEE(of))
}

func pad4(b []byte) []byte { return append(b, make([]byte, -len(b)&3)...) }

func (*xzFormat) header() []byte {
	return appendCRC(append([]byte("\xFD7zXZ\x00"), xzFlags...), xzFlags)
}

func (*xzFormat) newPacker() (packer, error) {
	enc, err := newLZMA2Encoder()
	return func(dst, chunk []byte) ([]byte, error) {
		data, err := enc.encode(dst, chunk)
		return xzBlock(data, chunk), err
	}, err
}

// xzBlock wraps data, the encoded form of chunk, in place.
func xzBlock(data, chunk []byte) []byte {
	header := []byte{0, xzBothSizes}
	header = binary.AppendUvarint(header, uint64(len(data)))
	header = binary.AppendUvarint(header, uint64(len(chunk)))
	header = pad4(append(header, xzLZMA2, 1, lzma.EncodeDictCap(lzmaDictionary)))
	header[0] = byte(len(header) / 4)
	block := slices.Insert(data, 0, appendCRC(header, header)...)
	return appendCRC(pad4(block), chunk)
}

func (x *xzFormat) written(block []byte) {
	headerSize := 4 * (uint64(block[0]) + 1)
	packed, n := binary.Uvarint(block[2:])
	plain, _ := binary.Uvarint(block[2+n:])
	x.index = binary.AppendUvarint(x.index, headerSize+packed+xzCheckSize)
	x.index = binary.AppendUvarint(x.index, plain)
	x.blocks++
}

func (x *xzFormat) trailer() []byte {
	index := pad4(append(binary.AppendUvarint([]byte{0}, x.blocks), x.index...))
	footer := append(binary.LittleEndian.AppendUint32(nil, uint32(len(index)/4)), xzFlags...)
	return slices.Concat(appendCRC(index, index), appendCRC(nil, footer), footer, []byte("YZ"))
}

const (
	// lzmaDictionary is small because the library needs ten times as much, anew for each run.
	lzmaDictionary = 512 << 10
	// segmentSize is the most that LZMA2 can store uncompressed in one piece.
	segmentSize = 64 << 10

	lzma2End    = 0
	lzma2Stored = 1 // and resets the dictionary
)

// lzma2Encoder keeps from the library the two kinds of data that it is slow on
// to no gain, and that fill much of an image: zeros, and what is compressed
// already. LZMA2 lets runs be joined if each starts by resetting the dictionary.
type lzma2Encoder struct {
	zeros  []byte // an encoded segment of them
	trial  *zstd.Encoder
	sample []byte
}

func newLZMA2Encoder() (*lzma2Encoder, error) {
	trial, err := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithEncoderLevel(zstd.SpeedFastest),
		zstd.WithWindowSize(segmentSize), zstd.WithAllLitEntropyCompression(true), zstd.WithLowerEncoderMem(true))
	if err != nil {
		return nil, err
	}
	zeros, err := appendLZMA(nil, make([]byte, segmentSize))
	return &lzma2Encoder{zeros: zeros, trial: trial}, err
}

func (e *lzma2Encoder) encode(dst, chunk []byte) (_ []byte, err error) {
	var start, end int // of the run that waits for the library
	for segment := range slices.Chunk(chunk, segmentSize) {
		zero := len(segment) == segmentSize && sparse.IsZero(segment)
		if !zero && e.compressible(segment) {
			end += len(segment)
			continue
		}
		dst, err = appendLZMA(dst, chunk[start:end])
		if err != nil {
			return nil, err
		}
		if zero {
			dst = append(dst, e.zeros...)
		} else {
			dst = binary.BigEndian.AppendUint16(append(dst, lzma2Stored), uint16(len(segment)-1))
			dst = append(dst, segment...)
		}
		end += len(segment)
		start = end
	}
	dst, err = appendLZMA(dst, chunk[start:end])
	return append(dst, lzma2End), err
}

// compressible reports whether a far quicker compressor saves a sixteenth.
func (e *lzma2Encoder) compressible(segment []byte) bool {
	e.sample = e.trial.EncodeAll(segment, e.sample[:0])
	return len(e.sample) < len(segment)*15/16
}

// appendLZMA appends one compressed run, without the end mark.
func appendLZMA(dst, run []byte) ([]byte, error) {
	if len(run) == 0 {
		return dst, nil
	}
	buf := bytes.NewBuffer(dst)
	w, err := lzma.Writer2Config{DictCap: min(lzmaDictionary, max(2*segmentSize, len(run)))}.NewWriter2(buf)
	if err != nil {
		return nil, err
	}
	_, err = w.Write(run)
	err = errors.Join(err, w.Flush())
	return buf.Bytes(), err
}
