//go:build linux

package contents

import (
	"cmp"
	"maps"
	"slices"
)

// The fixed records of NTFS's file table. Those below ntfsFirstFree are its own.
const (
	ntfsLog       = 2
	ntfsVolume    = 3
	ntfsRoot      = 5
	ntfsExtend    = 11
	ntfsFirstFree = 16
)

// The types of a record's attributes.
const (
	attrFileName   = 0x30
	attrVolumeInfo = 0x70
	attrData       = 0x80
	attrReparse    = 0xc0
	attrEnd        = 0xffffffff
)

// ntfsFile is what a file's records say.
type ntfsFile struct {
	name   string
	parent int64
	size   int64
	// isDir is false for a directory that has data of its own, or is a link.
	isDir bool
}

// ntfs reads the file table from end to end, so it also finds a file that its directory has lost.
type ntfs struct {
	source
	clusterSize, recordSize int64
	files                   map[int64]ntfsFile
	unflushed               bool
}

func readNTFS(dev source, s *Summary) error {
	boot, err := dev.read(0, 512)
	if err != nil {
		return err
	}
	// A count of more than 128 is a negative one, and stands for a power of two.
	v := &ntfs{source: dev, files: map[int64]ntfsFile{}, clusterSize: boot.number(11, 2) * boot.number(13, 1)}
	if n := boot.number(13, 1); n > 128 {
		v.clusterSize = boot.number(11, 2) << (256 - n)
	}
	v.recordSize = boot.number(64, 1) * v.clusterSize
	if boot.number(64, 1) > 128 {
		v.recordSize = 1 << (256 - boot.number(64, 1))
	}
	if v.clusterSize <= 0 || v.recordSize < 512 || v.recordSize > 4096 {
		return errDamaged
	}
	scanned := v.scan(boot.number(48, 8) * v.clusterSize)
	for _, number := range slices.Sorted(maps.Keys(v.files)) {
		if name, own := v.pathOf(number); !own {
			if err := s.add(name, v.files[number].isDir, v.files[number].size); err != nil {
				return err
			}
		}
	}
	if scanned == nil && v.unflushed && s.Files == 0 {
		return errUnflushed
	}
	return scanned
}

// scan reads each record of the table, whose first record says where the others are.
func (v *ntfs) scan(at int64) error {
	first, err := v.read(at, v.recordSize)
	if err != nil {
		return err
	}
	table := attribute(fixedUp(first), attrData)
	records, number := table.number(56, 8)/v.recordSize, int64(0)
	var pending block // a cluster may be smaller than a record
	for _, run := range v.runs(table) {
		const step = 1 << 20
		for done := int64(0); done < run.length && number < records; done += step {
			piece, err := v.read(run.offset+done, min(step, run.length-done))
			if err != nil {
				return err
			}
			pending = append(pending, piece...)
			for ; int64(len(pending)) >= v.recordSize && number < records; number++ {
				if err := v.note(number, pending[:v.recordSize]); err != nil {
					return err
				}
				pending = pending[v.recordSize:]
			}
		}
	}
	if number < max(records, ntfsFirstFree) {
		return errDamaged
	}
	return nil
}

func (v *ntfs) note(number int64, raw block) error {
	const inUse, directory, dosName, dirty, numberWidth = 1, 2, 2, 1, 6
	if number > 2*maxEntries {
		return errTooMany
	}
	if number >= ntfsFirstFree && (raw.number(0, 4) == 0 || raw.has(0, "FILE") && raw.number(22, 2)&inUse == 0) {
		return nil
	}
	record := fixedUp(raw)
	switch {
	case record == nil:
		return errDamaged
	case number == ntfsLog:
		return v.readLog(record)
	case number == ntfsVolume:
		v.unflushed = v.unflushed || value(attribute(record, attrVolumeInfo)).number(10, 2)&dirty != 0
	}
	// A file with many attributes has further records, which name its first.
	base := record.number(32, numberWidth)
	if record.number(32, 8) == 0 {
		base = number
	}
	f, known := v.files[base]
	f.isDir = (f.isDir || !known) && (base != number || record.number(22, 2)&directory != 0)
	for _, a := range attributes(record) {
		switch content := value(a); a.number(0, 4) {
		case attrFileName:
			if f.name == "" || content.number(65, 1) != dosName {
				f.name, f.parent = content.part(66, 2*content.number(64, 1)).text(), content.number(0, numberWidth)
			}
		case attrData, attrReparse:
			f.isDir = false
			f.size += int64(len(content))
			if !resident(a) && a.number(16, 8) == 0 {
				f.size += a.number(48, 8)
			}
		}
	}
	v.files[base] = f
	return nil
}

// readLog looks at the two pages that say whether the journal has to be replayed. A new journal has neither.
func (v *ntfs) readLog(record block) error {
	const pageSize, noClient, clean = 4096, 0xffff, 2
	runs := v.runs(attribute(record, attrData))
	if len(runs) == 0 {
		return errDamaged
	}
	pages, err := v.read(runs[0].offset, 2*pageSize)
	for page := range slices.Chunk(pages, pageSize) {
		area := page.part(page.number(24, 2), 16)
		if page.has(0, "RSTR") && area.number(12, 2) != noClient && area.number(14, 2)&clean == 0 {
			v.unflushed = true
		}
	}
	return err
}

// pathOf also reports whether the file is one of NTFS's own.
func (v *ntfs) pathOf(number int64) (name string, own bool) {
	const deepest = 64
	if number < ntfsFirstFree {
		return "", true
	}
	var names []string
	for ; number != ntfsRoot && len(names) < deepest; number = v.files[number].parent {
		if number == ntfsExtend {
			return "", true
		}
		names = append(names, cmp.Or(v.files[number].name, "?"))
		if number < ntfsFirstFree {
			break
		}
	}
	for _, part := range slices.Backward(names) {
		name = join(name, part)
	}
	return name, false
}

// fixedUp puts back the ends of a record's sectors, which on the disk hold a mark. A torn record gives nil.
func fixedUp(record block) block {
	marks := record.part(record.number(4, 2), 2*record.number(6, 2))
	if !record.has(0, "FILE") || len(marks) != 2+len(record)/256 {
		return nil
	}
	for i := int64(1); i*512 <= int64(len(record)); i++ {
		if record.number(i*512-2, 2) != marks.number(0, 2) {
			return nil
		}
		copy(record.part(i*512-2, 2), marks.part(2*i, 2))
	}
	return record
}

func attributes(record block) (all []block) {
	for at := record.number(20, 2); record.number(at, 4) != attrEnd; {
		length := record.number(at+4, 4)
		if length == 0 {
			break
		}
		all, at = append(all, record.part(at, length)), at+length
	}
	return all
}

func attribute(record block, kind int64) block {
	for _, a := range attributes(record) {
		if a.number(0, 4) == kind {
			return a
		}
	}
	return nil
}

func resident(a block) bool { return a.number(8, 1) == 0 }

// value is empty for an attribute whose data lies outside its record.
func value(a block) block {
	if !resident(a) {
		return nil
	}
	return a.part(a.number(20, 2), a.number(16, 4))
}

type run struct{ offset, length int64 }

// runs says where an attribute's data lies. Each run's start is signed, and counts from the one before.
func (v *ntfs) runs(a block) (all []run) {
	var cluster int64
	for at := a.number(32, 2); !resident(a) && a.number(at, 1) != 0; {
		lengthWidth, startWidth := a.number(at, 1)&0xf, min(a.number(at, 1)>>4, 8)
		unused := 64 - 8*startWidth
		cluster += a.number(at+1+lengthWidth, startWidth) << unused >> unused
		all = append(all, run{cluster * v.clusterSize, a.number(at+1, lengthWidth) * v.clusterSize})
		at += 1 + lengthWidth + startWidth
	}
	return all
}
