package base

import (
	"errors"
	"io"
	"slices"
	"sync"

	"github.com/klauspost/compress/zstd"
)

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
