package flash

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"math"
	"slices"
)

// Where the fields are, in a GPT header and in an MBR. The tables are patched
// and not encoded afresh, so that boot code, GUIDs and flags stay as they are.
const (
	gptHeaderSize   = 12
	gptChecksum     = 16
	gptThisLBA      = 24
	gptOtherLBA     = 32
	gptLastUsable   = 48
	gptEntriesLBA   = 72
	gptEntryCount   = 80
	gptEntrySize    = 84
	gptLeastHeader  = 92
	mbrEntries      = 446
	mbrEntrySize    = 16
	mbrEntryType    = 4
	mbrEntryStart   = 8
	mbrEntrySectors = 12
	protectiveType  = 0xee
)

var le = binary.LittleEndian

// gpt is what it takes to fit an image's GPT to a disk of another size.
type gpt struct {
	// entries is the array of partitions, in whole sectors.
	entries []byte
	// backup is where the image has its second copy, if it has one.
	backup span
}

// protectiveEntry returns the entry of an MBR that stands for a GPT, or nil.
func protectiveEntry(mbr []byte) []byte {
	for entry := range slices.Chunk(mbr[mbrEntries:mbrEntries+4*mbrEntrySize], mbrEntrySize) {
		if entry[mbrEntryType] == protectiveType {
			return entry
		}
	}
	return nil
}

// readGPT returns nil for an MBR. Package disk has compared the checksums.
func readGPT(head []byte, imageSize int64) (*gpt, error) {
	if protectiveEntry(head) == nil {
		return nil, nil
	}
	header := head[sector : 2*sector]
	lba := func(field int) int64 { return int64(min(le.Uint64(header[field:]), math.MaxInt64/sector/2)) * sector }
	count := func(field int) int64 { return int64(min(le.Uint32(header[field:]), edge)) }
	length := roundUp(count(gptEntryCount)*count(gptEntrySize), sector)
	entries, headerSize := span{lba(gptEntriesLBA), lba(gptEntriesLBA) + length}, le.Uint32(header[gptHeaderSize:])
	usableEnd, diskEnd := lba(gptLastUsable)+sector, lba(gptOtherLBA)+sector
	switch {
	case headerSize < gptLeastHeader || headerSize > sector || usableEnd+length+sector > diskEnd:
		return nil, errors.New("its GPT header is damaged")
	case entries.end > int64(len(head)):
		return nil, errors.New("its GPT lists the partitions outside the first MiB")
	case diskEnd > imageSize:
		return nil, errors.New("it is cut short: its backup GPT is missing")
	}
	return &gpt{slices.Clone(head[entries.start:entries.end]), span{diskEnd - sector - length, diskEnd}}, nil
}

// fit changes head to describe a disk of this size, and returns the backup that ends that disk.
func (g *gpt) fit(head []byte, size int64) (backup []byte) {
	last := uint64(size/sector - 1)
	backupEntries := last - uint64(len(g.entries)/sector)
	primary := head[sector : 2*sector]
	if size != g.backup.end {
		// A hybrid MBR's protective entry stops short of the end, and must go on doing so.
		entry := protectiveEntry(head)
		start := uint64(le.Uint32(entry[mbrEntryStart:]))
		if start+uint64(le.Uint32(entry[mbrEntrySectors:])) == uint64(g.backup.end/sector) {
			le.PutUint32(entry[mbrEntrySectors:], uint32(min(last+1-start, math.MaxUint32)))
		}
		le.PutUint64(primary[gptOtherLBA:], last)
		le.PutUint64(primary[gptLastUsable:], backupEntries-1)
		seal(primary)
	}
	second := slices.Clone(primary)
	le.PutUint64(second[gptThisLBA:], last)
	le.PutUint64(second[gptOtherLBA:], 1)
	le.PutUint64(second[gptEntriesLBA:], backupEntries)
	seal(second)
	return slices.Concat(g.entries, second)
}

func seal(header []byte) {
	le.PutUint32(header[gptChecksum:], 0)
	le.PutUint32(header[gptChecksum:], crc32.ChecksumIEEE(header[:le.Uint32(header[gptHeaderSize:])]))
}
