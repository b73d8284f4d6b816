package base

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"iter"
	"slices"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// An xz file is one or more streams, each a header, blocks, an index of the
// blocks' sizes and a footer. See https://tukaani.org/xz/xz-file-format.txt.
const (
	xzMagic       = "\xfd7zXZ\x00"
	xzFooterMagic = "YZ"
	xzEdgeSize    = 12 // of a stream's header, and of its footer
	xzFilterLZMA2 = 0x21

	maxXZBlocks = 1 << 18
)

var (
	errXZEnd    = errors.New("it does not end as an xz file does")
	errXZIndex  = errors.New("its index is wrong")
	errXZHeader = errors.New("a block header is wrong")
	errXZBlocks = hint.With(errors.New("it is divided into too many blocks"), unpackHint)
)

// xzBlock is a part of the image that can be decoded on its own.
type xzBlock struct {
	// at and packed place it in the file; packed leaves out the padding.
	at, packed int64
	// off and size place it in the image.
	off, size int64
	// flags are its stream's, and name the kind of checksum.
	flags [2]byte
}

func padded(n int64) int64 { return (n + 3) &^ 3 }

// readXZIndex lists the blocks of all streams, working back from the end of the file.
func readXZIndex(r io.ReaderAt, end int64) (blocks []xzBlock, size int64, err error) {
	if end%4 != 0 {
		return nil, 0, errXZEnd
	}
	for end > 0 {
		end, err = beforePadding(r, end)
		if err != nil {
			return nil, 0, err
		}
		var stream []xzBlock
		stream, end, err = readXZStream(r, end)
		if err != nil {
			return nil, 0, err
		}
		slices.Reverse(stream)
		blocks = append(blocks, stream...)
		if len(blocks) > maxXZBlocks {
			return nil, 0, errXZBlocks
		}
	}
	slices.Reverse(blocks)
	for i := range blocks {
		blocks[i].off = size
		size += blocks[i].size
		if size > MaxSize {
			return nil, 0, errTooLarge
		}
	}
	return blocks, size, nil
}

// beforePadding steps back over the zeros that may follow a stream.
func beforePadding(r io.ReaderAt, end int64) (int64, error) {
	var buf [holeSize]byte
	for end > 0 {
		tail := buf[:min(end, holeSize)]
		end -= int64(len(tail))
		if _, err := r.ReadAt(tail, end); err != nil {
			return 0, err
		}
		if kept := len(bytes.TrimRight(tail, "\x00")); kept > 0 {
			return end + padded(int64(kept)), nil
		}
	}
	return 0, errXZEnd
}

// readXZStream returns the blocks of the stream that ends at end, and where it starts.
func readXZStream(r io.ReaderAt, end int64) (blocks []xzBlock, start int64, err error) {
	var edge [xzEdgeSize]byte
	if end < 2*xzEdgeSize {
		return nil, 0, errXZEnd
	}
	if _, err := r.ReadAt(edge[:], end-xzEdgeSize); err != nil {
		return nil, 0, err
	}
	if string(edge[10:]) != xzFooterMagic || binary.LittleEndian.Uint32(edge[:]) != crc32.ChecksumIEEE(edge[4:10]) {
		return nil, 0, errXZEnd
	}
	flags := [2]byte(edge[8:10])
	indexSize := (int64(binary.LittleEndian.Uint32(edge[4:])) + 1) * 4
	indexAt := end - xzEdgeSize - indexSize
	if indexAt < xzEdgeSize {
		return nil, 0, errXZIndex
	}
	if indexSize > 16*maxXZBlocks {
		return nil, 0, errXZBlocks
	}
	index := make([]byte, indexSize)
	if _, err := r.ReadAt(index, indexAt); err != nil {
		return nil, 0, err
	}
	blocks, length, err := parseXZIndex(index, indexAt-xzEdgeSize)
	if err != nil {
		return nil, 0, err
	}
	start = indexAt - length - xzEdgeSize
	if _, err := r.ReadAt(edge[:], start); err != nil {
		return nil, 0, err
	}
	if !bytes.Equal(edge[:], xzHeader(flags)) {
		return nil, 0, errXZIndex
	}
	for i := range blocks {
		blocks[i].at += start + xzEdgeSize
		blocks[i].flags = flags
	}
	return blocks, start, nil
}

// parseXZIndex returns the blocks, placed from 0, and their length, which must fit in room.
func parseXZIndex(index []byte, room int64) (blocks []xzBlock, length int64, err error) {
	if !crcFollows(index) || index[0] != 0 {
		return nil, 0, errXZIndex
	}
	records := bytes.NewReader(index[1 : len(index)-4])
	count, err := binary.ReadUvarint(records)
	if err != nil {
		return nil, 0, errXZIndex
	}
	if count > maxXZBlocks {
		return nil, 0, errXZBlocks
	}
	for range count {
		packed, errA := binary.ReadUvarint(records)
		size, errB := binary.ReadUvarint(records)
		if errA != nil || errB != nil || packed == 0 || packed > uint64(room-length) {
			return nil, 0, errXZIndex
		}
		if size > MaxSize {
			return nil, 0, errTooLarge
		}
		blocks = append(blocks, xzBlock{at: length, packed: int64(packed), size: int64(size)})
		length += padded(int64(packed))
	}
	return blocks, length, nil
}

func crcFollows(data []byte) bool {
	n := len(data) - 4
	return n > 0 && binary.LittleEndian.Uint32(data[n:]) == crc32.ChecksumIEEE(data[:n])
}

func appendCRC(to, of []byte) []byte {
	return binary.LittleEndian.AppendUint32(to, crc32.ChecksumIEEE(of))
}

func xzHeader(flags [2]byte) []byte {
	return appendCRC(append([]byte(xzMagic), flags[:]...), flags[:])
}

// xzBlockHeader is what a block says of itself.
type xzBlockHeader struct {
	length int64
	// data and size are the block's content, packed and unpacked. Each is 0 if it is left to the index.
	data, size uint64
	// dictionary is the size of the history that the block's decoder will allocate.
	dictionary int64
}

func readXZBlockHeader(r io.ReaderAt, at int64) (h xzBlockHeader, err error) {
	const hasData, hasSize = 0x40, 0x80
	header := make([]byte, 1024)
	n, err := r.ReadAt(header, at)
	if err != nil && !errors.Is(err, io.EOF) {
		return h, err
	}
	h.length = (int64(header[0]) + 1) * 4
	if h.length < 8 || h.length > int64(n) || !crcFollows(header[:h.length]) {
		return h, errXZHeader
	}
	// A fault in a number shows as a missing filter.
	fields := bytes.NewBuffer(header[2 : h.length-4])
	if header[1]&hasData != 0 {
		h.data, _ = binary.ReadUvarint(fields)
	}
	if header[1]&hasSize != 0 {
		h.size, _ = binary.ReadUvarint(fields)
	}
	for range header[1]&3 + 1 {
		id, _ := binary.ReadUvarint(fields)
		length, _ := binary.ReadUvarint(fields)
		if p := fields.Next(int(min(length, 1024))); id == xzFilterLZMA2 && len(p) == 1 && p[0] <= 40 {
			h.dictionary = int64(2|p[0]&1) << (p[0]/2 + 11)
			return h, nil
		}
	}
	return h, errXZHeader
}

// statesSizes is true of the blocks that xz writes with several threads.
func (h xzBlockHeader) statesSizes() bool {
	return h.data > 0 && h.size > 0 && max(h.data, h.size) <= MaxSize
}

// leadingXZBlocks finds blocks without the index, by stepping from each header to the next.
// It stops at whatever is not a block that states its sizes and makes do with this window.
func leadingXZBlocks(r io.ReaderAt, window int64) iter.Seq[xzBlock] {
	return func(yield func(xzBlock) bool) {
		b := xzBlock{at: xzEdgeSize}
		if _, err := r.ReadAt(b.flags[:], int64(len(xzMagic))); err != nil {
			return
		}
		var checksum int64
		if kind := b.flags[1] & 0x0f; kind > 0 {
			checksum = 4 << ((kind - 1) / 3)
		}
		for range maxXZBlocks {
			h, err := readXZBlockHeader(r, b.at)
			b.packed, b.size = h.length+int64(h.data)+checksum, int64(h.size)
			if err != nil || !h.statesSizes() || h.dictionary > window || !yield(b) {
				return
			}
			b.at, b.off = b.at+padded(b.packed), b.off+b.size
		}
	}
}

// stream wraps the block's bytes as a whole xz file, so that any decoder can
// take it, and will check its size and checksum.
func (b xzBlock) stream(content io.Reader) io.Reader {
	index := binary.AppendUvarint(binary.AppendUvarint([]byte{0, 1}, uint64(b.packed)), uint64(b.size))
	index = append(index, zeros[:-len(index)&3]...)
	index = appendCRC(index, index)
	fields := append(binary.LittleEndian.AppendUint32(nil, uint32(len(index)/4-1)), b.flags[:]...)
	tail := slices.Concat(appendCRC(index, fields), fields, []byte(xzFooterMagic))
	return io.MultiReader(bytes.NewReader(xzHeader(b.flags)), content, bytes.NewReader(tail))
}
