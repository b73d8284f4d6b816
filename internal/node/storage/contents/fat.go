//go:build linux

package contents

import (
	"cmp"
	"slices"
	"strings"
)

// readFAT reads FAT12, FAT16 and FAT32.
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
