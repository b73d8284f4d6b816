package ext4

import "math/bits"

const (
	hashLegacy = iota
	hashHalfMD4
	hashTEA
)

// nameHash is a name's key in a directory index. The lowest bit is always clear.
func (f *FS) nameHash(kind byte, name string) uint32 {
	// The hash depends on whether char was signed on the machine that made the filesystem.
	chars := make([]uint32, len(name))
	for i := range chars {
		chars[i] = uint32(int8(name[i]))
		if sbFlags.get(f.super)&flagUnsignedHash != 0 {
			chars[i] = uint32(name[i])
		}
	}
	var state [4]uint32
	for i := range state {
		state[i] = le.Uint32(f.super[0xEC+4*i:])
	}
	if state == [4]uint32{} {
		state = [4]uint32{0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476}
	}
	switch kind {
	case hashLegacy:
		return legacyHash(chars)
	case hashHalfMD4:
		for i := 0; i < len(chars); i += 32 {
			halfMD4(&state, hashWords(chars[i:]))
		}
		return state[1] &^ 1
	default:
		for i := 0; i < len(chars); i += 16 {
			tea(&state, hashWords(chars[i:]))
		}
		return state[0] &^ 1
	}
}

// hashWords packs the first characters four to a word, padded with their number.
func hashWords(chars []uint32) (words [8]uint32) {
	for i := range words {
		words[i] = uint32(len(chars)) * 0x01010101
	}
	for i, c := range chars[:min(len(chars), 4*len(words))] {
		words[i/4] = words[i/4]<<8 + c
	}
	return words
}

func legacyHash(chars []uint32) uint32 {
	current, previous := uint32(0x12A3FE2D), uint32(0x37ABE8F9)
	for _, c := range chars {
		next := previous + (current ^ c*7152373)
		if next >= 1<<31 {
			next -= 1<<31 - 1
		}
		current, previous = next, current
	}
	return current << 1
}

var md4Rounds = [3]struct {
	mix      func(x, y, z uint32) uint32
	constant uint32
	order    [8]int
	shifts   [4]int
}{
	{func(x, y, z uint32) uint32 { return x&y | ^x&z }, 0,
		[8]int{0, 1, 2, 3, 4, 5, 6, 7}, [4]int{3, 7, 11, 19}},
	{func(x, y, z uint32) uint32 { return x&y | x&z | y&z }, 0x5A827999,
		[8]int{1, 3, 5, 7, 0, 2, 4, 6}, [4]int{3, 5, 9, 13}},
	{func(x, y, z uint32) uint32 { return x ^ y ^ z }, 0x6ED9EBA1,
		[8]int{3, 7, 2, 6, 1, 5, 0, 4}, [4]int{3, 9, 11, 15}},
}

func halfMD4(state *[4]uint32, words [8]uint32) {
	a, b, c, d := state[0], state[1], state[2], state[3]
	for _, round := range md4Rounds {
		for i, w := range round.order {
			a, b, c, d = d, bits.RotateLeft32(a+round.mix(b, c, d)+words[w]+round.constant, round.shifts[i%4]), b, c
		}
	}
	*state = [4]uint32{state[0] + a, state[1] + b, state[2] + c, state[3] + d}
}

func tea(state *[4]uint32, key [8]uint32) {
	x, y := state[0], state[1]
	var sum uint32
	for range 16 {
		sum += 0x9E3779B9
		x += (y<<4 + key[0]) ^ (y + sum) ^ (y>>5 + key[1])
		y += (x<<4 + key[2]) ^ (x + sum) ^ (x>>5 + key[3])
	}
	state[0] += x
	state[1] += y
}
