package output

import (
	"encoding/binary"
	"hash/crc32"
	"slices"

	"github.com/ulikunitz/xz/lzma"
)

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
