package ext4

import (
	"encoding/binary"
	"hash/crc32"
)

var le = binary.LittleEndian

// field is a little-endian number in an on-disk structure. Those that outgrew
// their first width have an upper half elsewhere, which short structures lack.
type field struct{ at, size, hiAt, hiSize int }

// width is the number of bytes that the field has in b.
func (x field) width(b []byte) int {
	if x.hiAt+x.hiSize > len(b) {
		return x.size
	}
	return x.size + x.hiSize
}

func (x field) position(i int) int {
	if i < x.size {
		return x.at + i
	}
	return x.hiAt + i - x.size
}

func (x field) get(b []byte) (v int64) {
	for i := range x.width(b) {
		v |= int64(b[x.position(i)]) << (8 * i)
	}
	return v
}

func (x field) set(b []byte, v int64) {
	for i := range x.width(b) {
		b[x.position(i)] = byte(v >> (8 * i))
	}
}

// matches reports whether the field holds as much of sum as it has room for.
func (x field) matches(b []byte, sum uint32) bool {
	return x.get(b) == int64(sum)&(1<<(8*x.width(b))-1)
}

func le32(v int64) []byte { return le.AppendUint32(nil, uint32(v)) }

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// crc32c is ext4's variant, which inverts neither the seed nor the result.
func crc32c(seed uint32, parts ...[]byte) uint32 {
	for _, p := range parts {
		seed = ^crc32.Update(^seed, castagnoli, p)
	}
	return seed
}

// crc16 guards group descriptors under uninit_bg.
func crc16(parts ...[]byte) uint16 {
	sum := uint16(0xFFFF)
	for _, p := range parts {
		for _, b := range p {
			sum ^= uint16(b)
			for range 8 {
				sum = sum>>1 ^ 0xA001*(sum&1)
			}
		}
	}
	return sum
}
