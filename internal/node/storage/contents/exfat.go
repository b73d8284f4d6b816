//go:build linux

package contents

import (
	"math/bits"
	"slices"
)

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
