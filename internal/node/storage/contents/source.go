//go:build linux

package contents

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"unicode/utf16"
)

// maxRead is more than any directory of FAT can hold, or any cluster of exFAT.
const maxRead = 32 << 20

// source is a device whose every number may be wrong.
type source struct {
	ctx context.Context
	io.ReaderAt
}

func (s source) read(offset, length int64) (block, error) {
	if err := s.ctx.Err(); err != nil {
		return nil, err
	}
	if offset < 0 || length <= 0 || length > maxRead {
		return nil, errDamaged
	}
	b := make(block, length)
	_, err := s.ReadAt(b, offset)
	if errors.Is(err, io.EOF) {
		err = errDamaged
	}
	return b, err
}

// block is bytes of a device. Past its end it reads as nothing, or as zero.
type block []byte

func (b block) part(offset, length int64) block {
	if offset < 0 || length < 0 || offset > int64(len(b)) {
		return nil
	}
	return b[offset : offset+min(length, int64(len(b))-offset)]
}

// number reads a little-endian number of up to 8 bytes.
func (b block) number(offset, width int64) int64 {
	var n [8]byte
	copy(n[:], b.part(offset, width))
	return int64(binary.LittleEndian.Uint64(n[:]))
}

func (b block) has(offset int64, text string) bool {
	return string(b.part(offset, int64(len(text)))) == text
}

// text reads UTF-16, up to the first zero.
func (b block) text() string {
	var units []uint16
	for at := int64(0); b.number(at, 2) != 0; at += 2 {
		units = append(units, uint16(b.number(at, 2)))
	}
	return string(utf16.Decode(units))
}
