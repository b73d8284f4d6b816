package ext4

import (
	"bytes"
	"cmp"
	"fmt"
	"math/bits"
	"slices"
)

// A large directory has a hash index: block 0 is its root, and at most one level
// of nodes lies between that and the leaves, which are ordinary directory blocks.
// Each holds an array of (lowest hash, block), whose first hash is replaced by
// the array's capacity and length.
const (
	rootHashKind = 0x1C
	rootInfoLen  = 0x1D
	rootLevels   = 0x1E
	rootArray    = 0x20
	nodeArray    = 0x08
	slotSize     = 8
)

type slot struct{ hash, block uint32 }

// capacity is the length of an array that starts at an offset. A checksum takes the last slot.
func (f *FS) capacity(array int) int {
	n := (int(f.blockSize) - array) / slotSize
	if f.has(metadataCsum) {
		n--
	}
	return n
}

func (d *directory) indexChecksum(b []byte, array, count int) uint32 {
	return crc32c(d.inodeSeed(d.in), b[:array+count*slotSize], b[len(b)-8:len(b)-4], le32(0))
}

// descend returns the block that covers hash, by the array in b.
func (d *directory) descend(b []byte, array int, hash uint32) (*dirBlock, error) {
	count := int(le.Uint16(b[array+2:]))
	if int(le.Uint16(b[array:])) != d.capacity(array) || count == 0 || count > d.capacity(array) ||
		d.has(metadataCsum) && le.Uint32(b[len(b)-4:]) != d.indexChecksum(b, array, count) {
		return nil, d.bad()
	}
	i := count - 1
	for i > 0 && le.Uint32(b[array+i*slotSize:]) > hash {
		i--
	}
	child := le.Uint32(b[array+i*slotSize+4:])
	if child == 0 {
		return nil, d.bad()
	}
	return d.block(int64(child))
}

// addIndexed puts x in the leaf for its hash, or rebuilds the directory if that is full.
func (e *Editor) addIndexed(d *directory, x entry) error {
	root, err := d.block(0)
	if err != nil {
		return err
	}
	if len(root.entries) != 2 || root.entries[0].name != "." || root.entries[1].name != ".." ||
		root.raw[rootHashKind] > hashTEA || root.raw[rootLevels] > 1 {
		return d.bad()
	}
	hash := e.nameHash(root.raw[rootHashKind], x.name)
	leaf, err := d.descend(root.raw, rootArray, hash)
	if err == nil && root.raw[rootLevels] == 1 {
		leaf, err = d.descend(leaf.raw, nodeArray, hash)
	}
	if err != nil {
		return err
	}
	if entries := append(leaf.entries, x); e.fits(entries) {
		return e.writeLeaf(d, leaf.at, entries)
	}
	entries, err := d.list()
	if err != nil {
		return err
	}
	content, err := d.encodeIndexed(root, append(entries, x))
	if err != nil {
		return err
	}
	if err := e.store(d.in, bytes.NewReader(content), int64(len(content))); err != nil {
		return err
	}
	return e.freeRuns(append(d.m.data(), d.m.nodes...))
}

// encodeIndexed lays out a whole directory: the root, the leaves, then any nodes.
func (d *directory) encodeIndexed(oldRoot *dirBlock, entries []entry) ([]byte, error) {
	kind := oldRoot.raw[rootHashKind]
	hashes := make(map[string]uint32, len(entries))
	for _, x := range entries {
		hashes[x.name] = d.nameHash(kind, x.name)
	}
	slices.SortStableFunc(entries, func(a, b entry) int { return cmp.Compare(hashes[a.name], hashes[b.name]) })

	content := make([]byte, d.blockSize)
	var slots []slot
	add := func(hash uint32, block []byte) {
		slots = append(slots, slot{hash, uint32(int64(len(content)) / d.blockSize)})
		content = append(content, block...)
	}
	for start, end := 0, 0; start < len(entries); start = end {
		// Leaves keep some room, so that the next name seldom costs another rebuild.
		for size := 0; end < len(entries) && size+entries[end].size() <= d.leafRoom()*3/4; end++ {
			size += entries[end].size()
		}
		hash := hashes[entries[start].name]
		if start > 0 && hash == hashes[entries[start-1].name] {
			hash |= 1 // says that names with this hash began in the leaf before
		}
		add(hash, d.encodeLeaf(d.in, entries[start:end]))
	}
	if leaves := slots; len(leaves) > d.capacity(rootArray) {
		slots = nil
		for part := range slices.Chunk(leaves, d.capacity(nodeArray)) {
			node := make([]byte, d.blockSize)
			packEntries(node, nil)
			d.encodeArray(node, nodeArray, part)
			add(part[0].hash, node)
		}
		content[rootLevels] = 1
	}
	if len(slots) > d.capacity(rootArray) {
		return nil, fmt.Errorf("the directory cannot index %d names", len(entries))
	}
	root := content[:d.blockSize]
	packEntries(root, oldRoot.entries)
	root[rootHashKind], root[rootInfoLen] = kind, 8
	d.encodeArray(root, rootArray, slots)
	return content, nil
}

func (d *directory) encodeArray(b []byte, array int, slots []slot) {
	for i, s := range slots {
		le.PutUint32(b[array+i*slotSize:], s.hash)
		le.PutUint32(b[array+i*slotSize+4:], s.block)
	}
	le.PutUint16(b[array:], uint16(d.capacity(array)))
	le.PutUint16(b[array+2:], uint16(len(slots)))
	if d.has(metadataCsum) {
		le.PutUint32(b[len(b)-4:], d.indexChecksum(b, array, len(slots)))
	}
}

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
