package disk

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/diskfs/go-diskfs/backend"
	"github.com/diskfs/go-diskfs/partition/gpt"
	"github.com/diskfs/go-diskfs/partition/mbr"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

const (
	sector = 512
	mib    = 1 << 20
)

// unfit is the error for an image that cannot serve as a base, and damaged for one that has come to harm.
func unfit(format string, args ...any) error {
	return hint.With(fmt.Errorf(format, args...),
		"use a whole-disk Linux image with an ext4 root; `prole-image boards` lists bases that work")
}

func damaged(format string, args ...any) error {
	return hint.With(fmt.Errorf(format, args...), "download or copy the image again")
}

var le = binary.LittleEndian

type table struct {
	mbr *mbr.Table
	gpt *gpt.Table
}

func readTable(f backend.File, size int64) (t table, volumes []*volume, err error) {
	head := make([]byte, 4096+sector)
	if size < int64(len(head)) {
		return t, nil, damaged("the image has only %d bytes", size)
	}
	if _, err := f.ReadAt(head, 0); err != nil {
		return t, nil, fmt.Errorf("read the partition table: %w", err)
	}
	t.mbr, err = mbr.Read(f, sector, sector)
	switch {
	case err != nil || sniff(f, 0) == "iso9660":
	case slices.ContainsFunc(t.mbr.Partitions, func(p *mbr.Partition) bool { return p.Type == mbr.GPTProtective }):
		t.gpt, volumes, err = readGPT(f, head)
		if err != nil {
			return t, nil, err
		}
	default:
		volumes = mbrVolumes(t.mbr)
	}
	if len(volumes) == 0 {
		if kind := sniff(f, 0); kind != "" {
			return t, nil, unfit("the image is a bare %s filesystem, not a partitioned disk", kind)
		}
		return t, nil, unfit("the image has no partitions; it starts with %q", head[:16])
	}
	slices.SortFunc(volumes, func(a, b *volume) int { return cmp.Compare(a.Offset, b.Offset) })
	end := int64(sector)
	for _, v := range volumes {
		if v.Offset < end || v.Size <= 0 {
			return t, nil, damaged("the partition table is damaged: partition %d overlaps what is before it", v.Number)
		}
		end = v.Offset + v.Size
		if end > size || end < 0 {
			return t, nil, damaged("the image is cut short: partition %d ends at byte %d, and the image at %d",
				v.Number, end, size)
		}
	}
	return t, volumes, nil
}

func mbrVolumes(t *mbr.Table) (volumes []*volume) {
	for _, p := range t.Partitions {
		if p.Type == mbr.Empty || p.Size == 0 {
			continue
		}
		v := &volume{Partition: Partition{Number: p.Index, Offset: p.GetStart(), Size: p.GetSize()}, partUUID: p.UUID()}
		if p.Type == mbr.ExtendedCHS || p.Type == mbr.ExtendedLBA || p.Type == mbr.LinuxExtended {
			v.Type = "extended"
		}
		volumes = append(volumes, v)
	}
	return volumes
}

func readGPT(f backend.File, head []byte) (*gpt.Table, []*volume, error) {
	const signature = "EFI PART"
	header := head[sector:]
	if string(header[:8]) != signature && string(head[4096:4096+8]) == signature {
		return nil, nil, unfit("the image is partitioned for 4096-byte sectors, and cards and most disks have 512")
	}
	// The library allocates and loops by these two numbers without checking them.
	count, entrySize := le.Uint32(header[80:]), le.Uint32(header[84:])
	if string(header[:8]) != signature || count > 4096 || entrySize != gpt.PartitionEntrySize {
		return nil, nil, damaged("the image's GPT header is damaged")
	}
	t, err := gpt.Read(f, sector, sector)
	if err == nil && t.RecoveredFromBackup {
		err = errors.New("only its backup is intact")
	}
	if err != nil {
		return nil, nil, damaged("the image's GPT is damaged: %w", err)
	}
	var volumes []*volume
	for _, p := range t.Partitions {
		v := &volume{Partition: Partition{Number: p.Index, Offset: int64(p.Start) * sector, Size: int64(p.Size)}}
		v.partUUID, v.partLabel = p.GUID, p.Name
		if p.Type == gpt.BIOSBoot {
			v.Type = "bios-boot"
		}
		volumes = append(volumes, v)
	}
	return t, volumes, nil
}

// resizeLast gives the last partition a larger size, and the file room for it.
// Boot code, the disk ID and all GUIDs stay as they are.
func (im *Image) resizeLast(size int64) error {
	v := im.volumes[len(im.volumes)-1]
	end := v.Offset + size
	if im.table.gpt != nil {
		end += mib // for the backup table
	} else if end/sector > math.MaxUint32 {
		return errors.New("an MBR cannot describe more than 2 TiB")
	}
	if end > im.size {
		if err := im.file.Truncate(end); err != nil {
			return err
		}
		im.size = end
	}
	oldEnd := v.Offset + v.Size
	v.Size = size
	if im.table.gpt != nil {
		return im.writeGPT(v, oldEnd)
	}
	p := im.table.mbr.Partitions[v.Number-1]
	p.Size = uint32(size / sector)
	p.EndHead, p.EndSector, p.EndCylinder = 0xfe, 0xff, 0xff // "see the sector count instead"
	return im.table.mbr.Write(im.file, im.size)
}

// writeGPT records the new size of v, whose data so far ends at dataEnd.
func (im *Image) writeGPT(v *volume, dataEnd int64) error {
	t := im.table.gpt
	oldEnd := int64(t.TotalSize())
	// The old backup would now lie inside root, where a recovery tool might believe it.
	if from := max(int64(t.LastDataSector()+1)*sector, dataEnd, oldEnd-mib); from < oldEnd && oldEnd <= im.size {
		if _, err := im.file.WriteAt(make([]byte, oldEnd-from), from); err != nil {
			return err
		}
	}
	for _, p := range t.Partitions {
		if p.Index == v.Number {
			p.Size, p.End = uint64(v.Size), p.Start+uint64(v.Size/sector)-1
		}
	}
	t.Resize(uint64(im.size))
	// The library would replace the protective entry, losing its CHS fields and boot flag.
	t.ProtectiveMBR = false
	if err := t.Write(unsynced{im.file}, im.size); err != nil {
		return err
	}
	for _, p := range im.table.mbr.Partitions {
		if p.Type == mbr.GPTProtective && int64(p.Start)+int64(p.Size) == oldEnd/sector {
			p.Size = uint32(min(im.size/sector-int64(p.Start), math.MaxUint32))
		}
	}
	return im.table.mbr.Write(im.file, im.size)
}

// unsynced hides a file's Sync, with which the library would flush the whole image four times.
type unsynced struct{ backend.WritableFile }

const (
	// maxGrowths bounds the attempts to make room for one change. The first nearly always does.
	maxGrowths = 4
	// maxHeadroom is what a first boot may write before the vendor's own resize has run.
	maxHeadroom   = 64 * mib
	inodeHeadroom = 64
	// groupSize is the largest step by which ext4 gains inodes.
	groupSize = 128 * mib
	alignment = 4 * mib
)

func headroom(size int64) int64 { return min(size/8, maxHeadroom) }

func (im *Image) rootIsLast() bool { return im.root == im.volumes[len(im.volumes)-1] }

// keepHeadroom grows a root that the changes left nearly full. If root cannot
// grow, an image that holds its payload is still better than none.
func (im *Image) keepHeadroom(now time.Time) error {
	if im.root.editor == nil || !im.rootIsLast() {
		return nil
	}
	if free, inodes := im.root.ext4.Free(); free >= headroom(im.root.ext4.Size()) && inodes >= inodeHeadroom {
		return nil
	}
	return im.growFor(nil, now)
}

// growFor makes room in root for the changes and for twice the headroom, so
// that building on the result need not grow it again.
func (im *Image) growFor(changes []plan.Change, now time.Time) error {
	const block = 4096
	var payload int64
	for _, c := range changes {
		size, err := contentSize(c)
		if err != nil {
			return err
		}
		payload += size + block
	}
	root := im.root
	free, inodes := root.ext4.Free()
	more := max(payload+2*headroom(root.ext4.Size()+payload)-free, alignment)
	more += more / 16 // for the new groups' own tables
	if inodes < inodeHeadroom {
		more = max(more, groupSize)
	}
	end := (root.Offset + root.ext4.Size() + more + alignment - 1) / alignment * alignment
	if size := end - root.Offset; size > root.Size && im.rootIsLast() {
		if err := im.resizeLast(size); err != nil {
			return fmt.Errorf("grow the root partition to %d MiB: %w", size/mib, err)
		}
	} else if root.Size-root.ext4.Size() < mib {
		err := fmt.Errorf("the root filesystem lacks about %d MiB, and cannot grow because partition %d lies behind it",
			max(payload-free, 0)/mib+1, im.volumes[len(im.volumes)-1].Number)
		return hint.With(err, "enlarge the base's root partition, or put less into the image")
	}
	if err := im.edit(root, now); err != nil {
		return err
	}
	if err := root.editor.Grow(root.Size); err != nil {
		return fmt.Errorf("grow the root filesystem to %d MiB: %w", root.Size/mib, err)
	}
	return nil
}
