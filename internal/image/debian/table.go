package debian

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/diskfs/go-diskfs/partition/gpt"
	"github.com/diskfs/go-diskfs/partition/mbr"
)

const (
	sector        = 512
	sectorsPerMiB = 2048
	// biosStart is the first sector of the partition that holds GRUB's core image.
	biosStart = sectorsPerMiB
	// bootCodeSize is the part of sector 0 before the disk ID and the table.
	bootCodeSize = 440
)

// writeTable describes the filesystems that the recipe made. Root ends 1 MiB
// short of the file, which leaves room for a backup GPT.
func writeTable(path string, f flavour, work string) (err error) {
	img, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, img.Close()) }()
	info, err := img.Stat()
	if err != nil {
		return err
	}
	fat, root := uint64(f.fatStart*sectorsPerMiB), uint64(f.rootStart*sectorsPerMiB)
	end := uint64(info.Size()/sector - sectorsPerMiB)

	if f.name == pi.name {
		table := &mbr.Table{LogicalSectorSize: sector, PhysicalSectorSize: sector, Partitions: []*mbr.Partition{
			{Index: 1, Type: mbr.Fat32LBA, Start: uint32(fat), Size: uint32(root - fat)},
			{Index: 2, Type: mbr.Linux, Start: uint32(root), Size: uint32(end - root)},
		}}
		if err := table.Write(img, info.Size()); err != nil {
			return fmt.Errorf("write the partition table: %w", err)
		}
		_, err = img.WriteAt([]byte(rand.Text()[:4]), bootCodeSize)
		return err
	}

	part := func(n int, kind gpt.Type, name string, start, next uint64) *gpt.Partition {
		size := (next - start) * sector
		return &gpt.Partition{Index: n, Type: kind, Name: name, Start: start, End: next - 1, Size: size}
	}
	table := &gpt.Table{LogicalSectorSize: sector, PhysicalSectorSize: sector, ProtectiveMBR: true}
	table.Partitions = []*gpt.Partition{
		part(1, gpt.BIOSBoot, "bios", biosStart, fat),
		part(2, gpt.EFISystemPartition, "esp", fat, root),
		part(3, gpt.LinuxFilesystem, "root", root, end),
	}
	if err := table.Write(img, info.Size()); err != nil {
		return fmt.Errorf("write the partition table: %w", err)
	}
	return installBIOS(img, work)
}

// installBIOS does grub-bios-setup's job: each stage is told the sector of the next.
func installBIOS(img *os.File, work string) error {
	boot, err := os.ReadFile(filepath.Join(work, "bios-boot.img"))
	if err != nil {
		return err
	}
	core, err := os.ReadFile(filepath.Join(work, "bios-core.img"))
	if err != nil {
		return err
	}
	if len(boot) != sector || len(core) < sector {
		return fmt.Errorf("GRUB's BIOS images have unexpected sizes, %d and %d bytes", len(boot), len(core))
	}
	binary.LittleEndian.PutUint64(boot[0x5c:], biosStart)
	// Two NOPs turn on GRUB's remedy for a BIOS that passes a wrong drive number.
	copy(boot[0x66:], "\x90\x90")
	binary.LittleEndian.PutUint64(core[0x1f4:], biosStart+1)
	if _, err := img.WriteAt(boot[:bootCodeSize], 0); err != nil {
		return err
	}
	_, err = img.WriteAt(core, biosStart*sector)
	return err
}
