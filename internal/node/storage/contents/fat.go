//go:build linux

package contents

import (
	"cmp"
	"math/bits"
	"slices"
	"strings"
)

const (
	firstCluster = 2
	entrySize    = 32
)

// clusters is what FAT and exFAT share: a heap of clusters, a table that chains them, and directories of entries.
type clusters struct {
	source
	// table and heap are offsets, bits is the width of an entry of the table, and size is a cluster's.
	table, bits, heap, size, count int64
	// listed counts the clusters that the entries so far account for.
	listed int64
}

type entry struct {
	name        string
	isDir       bool
	first, size int64
	// contiguous says that the table has no chain for it.
	contiguous bool
}

func (c *clusters) valid(cluster int64) bool {
	return cluster >= firstCluster && cluster < firstCluster+c.count
}

func (c *clusters) holding(size int64) int64 { return (size + c.size - 1) / c.size }

// link decodes entry i of a piece of the table that begins with an even entry.
func (c *clusters) link(piece block, i int64) int64 {
	const widest = 28 // the rest is reserved in FAT32, and only the largest exFAT volumes need it
	value := piece.number(i*c.bits/8, 4) >> (i * c.bits % 8)
	if c.count >= 1<<widest-16 {
		return value
	}
	return value & (1<<min(c.bits, widest) - 1)
}

// data reads all the clusters of e.
func (c *clusters) data(e entry) (block, error) {
	if !c.valid(e.first) {
		return nil, errDamaged
	}
	if e.contiguous {
		return c.read(c.heap+(e.first-firstCluster)*c.size, c.holding(e.size)*c.size)
	}
	var all block
	for at := e.first; c.valid(at); {
		if len(all) >= maxRead {
			return nil, errDamaged
		}
		cluster, err := c.read(c.heap+(at-firstCluster)*c.size, c.size)
		if err != nil {
			return nil, err
		}
		pair, err := c.read(c.table+at&^1*c.bits/8, 8)
		if err != nil {
			return nil, err
		}
		all, at = append(all, cluster...), c.link(pair, at&1)
	}
	return all, nil
}

// walk visits the tree under the root's entries, nearest first.
func (c *clusters) walk(s *Summary, queue []entry, parse func(dir block) []entry) error {
	for seen := map[int64]bool{}; len(queue) > 0; queue = queue[1:] {
		e := queue[0]
		if err := s.add(e.name, e.isDir, e.size); err != nil {
			return err
		}
		if !e.isDir {
			c.listed += c.holding(e.size)
			continue
		}
		if seen[e.first] {
			return errDamaged
		}
		seen[e.first] = true
		if len(queue) > maxEntries {
			continue // add ends the walk before the queue does
		}
		dir, err := c.data(e)
		if err != nil {
			return err
		}
		c.listed += c.holding(int64(len(dir)))
		for _, child := range parse(dir) {
			child.name = join(e.name, child.name)
			queue = append(queue, child)
		}
	}
	return nil
}

func readFAT(dev source, s *Summary) error {
	boot, err := dev.read(0, 512)
	if err != nil {
		return err
	}
	sector, shortTable := boot.number(11, 2), boot.number(22, 2)
	c := &clusters{source: dev, table: boot.number(14, 2) * sector, size: boot.number(13, 1) * sector, bits: 16}
	if c.size == 0 {
		return errDamaged
	}
	rootAt := c.table + boot.number(16, 1)*cmp.Or(shortTable, boot.number(36, 4))*sector
	c.heap = rootAt + (boot.number(17, 2)*entrySize+sector-1)/sector*sector
	c.count = (cmp.Or(boot.number(19, 2), boot.number(32, 4))*sector - c.heap) / c.size

	const mostOfFAT12 = 4084
	var root block
	if shortTable == 0 {
		c.bits = 32
		root, err = c.data(entry{first: boot.number(44, 4)})
		c.listed = c.holding(int64(len(root)))
	} else {
		if c.count <= mostOfFAT12 {
			c.bits = 12
		}
		root, err = dev.read(rootAt, c.heap-rootAt)
	}
	if err != nil {
		return err
	}
	if err := c.walk(s, c.fatEntries(root), c.fatEntries); err != nil || s.Files > 0 {
		return err
	}
	return c.checkTable()
}

func (c *clusters) fatEntries(dir block) (entries []entry) {
	const deleted, longName, label, directory = 0xe5, 0x0f, 0x08, 0x10
	var long block
	for raw := range slices.Chunk(dir, entrySize) {
		switch attributes := raw.number(11, 1); {
		case raw[0] == 0:
			return entries
		case raw[0] != deleted && attributes&0x3f == longName:
			long = slices.Concat(raw.part(1, 10), raw.part(14, 12), raw.part(28, 4), long.part(0, 512))
			continue
		case raw[0] != deleted && raw[0] != '.' && attributes&label == 0:
			short := strings.TrimRight(string(raw.part(0, 8)), " ") + "." + string(raw.part(8, 3))
			e := entry{name: cmp.Or(long.text(), strings.TrimRight(short, " .")), isDir: attributes&directory != 0}
			e.first, e.size = raw.number(26, 2), raw.number(28, 4)
			if c.bits == 32 {
				e.first |= raw.number(20, 2) << 16
			}
			entries = append(entries, e)
		}
		long = nil
	}
	return entries
}

// checkTable fails if more clusters are taken than the directories list, as when a disk was pulled during a copy.
func (c *clusters) checkTable() error {
	const step = 1 << 16
	var taken int64
	for from, end := int64(0), firstCluster+c.count; from < end; from += step {
		piece, err := c.read(c.table+from*c.bits/8, (min(step, end-from)*c.bits+7)/8)
		if err != nil {
			return err
		}
		for i := max(from, firstCluster); i < min(from+step, end); i++ {
			if c.link(piece, i-from) != 0 {
				taken++
			}
		}
	}
	if taken != c.listed {
		return errLost
	}
	return nil
}

// The types of exFAT's directory entries that are in use.
const (
	exBitmap = 0x81
	exUpcase = 0x82
	exFile   = 0x85
	exStream = 0xc0
	exName   = 0xc1
)

func readExFAT(dev source, s *Summary) error {
	boot, err := dev.read(0, 512)
	if err != nil {
		return err
	}
	sectorShift, clusterShift := boot.number(108, 1), boot.number(109, 1)
	if !boot.has(3, "EXFAT   ") || sectorShift < 9 || sectorShift+clusterShift > 25 || boot.number(110, 1) != 1 {
		return errDamaged
	}
	c := &clusters{
		source: dev, table: boot.number(80, 4) << sectorShift, bits: 32, heap: boot.number(88, 4) << sectorShift,
		size: 1 << (sectorShift + clusterShift), count: boot.number(92, 4),
	}
	root, err := c.data(entry{first: boot.number(96, 4)})
	if err != nil {
		return err
	}
	c.listed = c.holding(int64(len(root)))
	if err := c.walk(s, exFATEntries(root), exFATEntries); err != nil || s.Files > 0 {
		return err
	}
	return c.checkBitmap(root)
}

func exFATEntries(dir block) (entries []entry) {
	const directory, noChain = 0x10, 0x02
	var name block
	var nameSize int64
	for raw := range slices.Chunk(dir, entrySize) {
		if raw[0] == 0 {
			break
		}
		if raw[0] == exFile {
			entries, name = append(entries, entry{name: "?", isDir: raw.number(4, 2)&directory != 0}), nil
		}
		if len(entries) == 0 {
			continue
		}
		switch e := &entries[len(entries)-1]; raw[0] {
		case exStream:
			e.contiguous, e.first, e.size = raw.number(1, 1)&noChain != 0, raw.number(20, 4), raw.number(24, 8)
			nameSize = 2 * raw.number(3, 1)
		case exName:
			name = append(name, raw.part(2, 30)...).part(0, nameSize)
			e.name = name.text()
		}
	}
	return entries
}

// checkBitmap is checkTable for exFAT, whose root also lists the bitmap and the table of capital letters.
func (c *clusters) checkBitmap(root block) error {
	var bitmap entry
	for raw := range slices.Chunk(root, entrySize) {
		if raw[0] == 0 {
			break
		}
		if raw[0] == exBitmap || raw[0] == exUpcase {
			c.listed += c.holding(raw.number(24, 8))
		}
		if raw[0] == exBitmap {
			bitmap.first = raw.number(20, 4)
		}
	}
	marks, err := c.data(bitmap)
	if err != nil {
		return err
	}
	var taken int64
	for _, eight := range marks.part(0, (c.count+7)/8) {
		taken += int64(bits.OnesCount8(eight))
	}
	if int64(len(marks))*8 < c.count || taken != c.listed {
		return errLost
	}
	return nil
}
