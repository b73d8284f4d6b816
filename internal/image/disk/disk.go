// Package disk presents a raw disk image as the system that it would boot: one
// tree of files across all its filesystems, to read and to change.
package disk

import (
	"cmp"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/diskfs/go-diskfs/backend"

	"github.com/prole-image/prole-image/internal/image/ext4"
	"github.com/prole-image/prole-image/internal/image/fat"
	"github.com/prole-image/prole-image/internal/image/imagefs"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/sparse"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Image is a disk image. It is not safe for concurrent use.
type Image struct {
	file    *os.File
	size    int64
	table   table
	volumes []*volume // in disk order
	root    *volume
}

type Partition struct {
	Number int
	// Type is the content: ext4, fat, bios-boot, another known name such as btrfs, or unknown.
	Type  string
	Label string
	// Mount is where the running system has it, or "".
	Mount string
	// Offset, Size and Free are in bytes. Free is known only for ext4 and FAT.
	Offset, Size, Free int64
}

// Open reads an image's layout. f need be writable only for Apply, and stays
// the caller's to close.
func Open(f *os.File) (*Image, error) {
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, fmt.Errorf("measure the image: %w", err)
	}
	im, err := readLayout(f, size)
	if err == nil {
		im.file = f
	}
	return im, err
}

// Read calls look with an image that can only be read. A failure of r is its result whatever look
// returns, since one who looks for a file takes any error to mean that it is not there.
func Read(r *io.SectionReader, look func(*Image) error) error {
	f := &readOnly{SectionReader: r}
	im, err := readLayout(f, r.Size())
	if err == nil {
		err = look(im)
	}
	return cmp.Or(f.err, err)
}

func readLayout(f backend.WritableFile, size int64) (im *Image, err error) {
	im = &Image{size: size}
	im.table, im.volumes, err = readTable(f, size)
	if err != nil {
		return nil, err
	}
	for _, v := range im.volumes {
		v.probe(f)
	}
	if err := im.findRoot(); err != nil {
		return nil, err
	}
	if err := im.findMounts(); err != nil {
		return nil, err
	}
	return im, nil
}

// Table returns the kind of partition table: "mbr" or "gpt".
func (im *Image) Table() string {
	if im.table.gpt != nil {
		return "gpt"
	}
	return "mbr"
}

func (im *Image) Partitions() []Partition {
	var all []Partition
	for _, v := range im.volumes {
		p := v.Partition
		switch {
		case v.ext4 != nil:
			p.Free, _ = v.ext4.Free()
		case v.fat != nil:
			p.Free = v.fat.Free()
		}
		all = append(all, p)
	}
	return all
}

// Unclean returns the first ext4 filesystem that needs e2fsck, and why. The reason is "" if there is none.
func (im *Image) Unclean() (Partition, string) {
	for _, v := range im.volumes {
		if v.ext4 != nil && v.ext4.Fault() != "" {
			return v.Partition, v.ext4.Fault()
		}
	}
	return Partition{}, ""
}

// Tree returns the whole system as it would be mounted. On ext4, a file's Sys
// is an *ext4.Stat. After Apply it shows the changes.
func (im *Image) Tree() plan.Tree { return tree{im} }

// FATDir returns the mount point of the FAT partition, or "" if there is none.
// Of several it is the one with the Pi's firmware, or else the first.
func (im *Image) FATDir() string {
	dir := ""
	for _, v := range im.volumes {
		if v.fat != nil && v.Mount != "" && (dir == "" || v.has("config.txt")) {
			dir = v.Mount
		}
	}
	return dir
}

// Arch returns the architecture of the userland: amd64, arm64 or arm. The
// kernel's may differ, as on a Pi that runs a 32-bit system.
func (im *Image) Arch() (string, error) {
	programs := strings.Fields("usr/lib/systemd/systemd lib/systemd/systemd sbin/init usr/bin/ls bin/ls bin/sh")
	for _, name := range programs {
		f, err := im.Tree().Open(name)
		if err != nil {
			continue
		}
		var header [20]byte
		_, err = io.ReadFull(f, header[:])
		_ = f.Close()
		if err != nil || string(header[:4]) != elf.ELFMAG {
			continue
		}
		machine := elf.Machine(le.Uint16(header[18:]))
		arches := map[elf.Machine]string{elf.EM_X86_64: "amd64", elf.EM_AARCH64: "arm64", elf.EM_ARM: "arm"}
		if arch, ok := arches[machine]; ok {
			return arch, nil
		}
		return "", hint.With(fmt.Errorf("the image's /%s is for %s, on which k3s does not run", name, machine),
			"use an amd64, arm64 or 32-bit arm base")
	}
	return "", unfit("cannot tell the image's architecture: none of /%s is a program", strings.Join(programs, ", /"))
}

// Used returns, in order, the bytes that a flasher must write: all but what a
// known filesystem marks as free.
func (im *Image) Used() (used []sparse.Range, err error) {
	var done int64
	for _, v := range im.volumes {
		var inner []sparse.Range
		size := v.Size
		switch {
		case v.ext4 != nil:
			size = v.ext4.Size()
			inner, err = v.ext4.Used()
		case v.fat != nil:
			inner = v.fat.Used()
		default:
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("map partition %d: %w", v.Number, err)
		}
		used = sparse.Extend(used, done, v.Offset-done)
		for _, r := range inner {
			used = sparse.Extend(used, v.Offset+r.Offset, r.Length)
		}
		done = v.Offset + size
	}
	return sparse.Extend(used, done, im.size-done), nil
}

// volume is a partition, with its filesystem if that is one of the two we know.
type volume struct {
	Partition
	partUUID, partLabel, uuid string
	ext4                      *ext4.FS
	fat                       *fat.FS
	editor                    *ext4.Editor // set during Apply, from the first change on
	// fault is why a filesystem of a known kind could not be opened.
	fault error
}

// filesystem is what ext4 and FAT have in common.
type filesystem interface {
	fs.ReadDirFS
	Lstat(name string) (fs.FileInfo, error)
}

func (v *volume) files() filesystem {
	switch {
	case v.ext4 != nil:
		return v.ext4
	case v.fat != nil:
		return v.fat
	}
	return nil
}

func (v *volume) has(names ...string) bool {
	return v.files() != nil && slices.ContainsFunc(names, func(name string) bool {
		_, err := v.files().Lstat(name)
		return err == nil
	})
}

func (v *volume) probe(f imagefs.Device) {
	e, err := ext4.Open(f, v.Offset, v.Size)
	if err == nil {
		v.Type, v.ext4, v.Label, v.uuid = "ext4", e, e.Label(), e.UUID()
		return
	}
	other, fatErr := fat.Open(f, v.Offset, v.Size)
	switch {
	case fatErr == nil:
		v.Type, v.fat, v.Label, v.uuid = "fat", other, other.Label(), other.UUID()
	case !errors.Is(fatErr, fat.ErrNotFAT):
		v.Type, v.fault = "fat", fatErr
	case !errors.Is(err, ext4.ErrNotExt4):
		v.Type, v.fault = "ext4", err
	default:
		v.Type = cmp.Or(v.Type, sniff(f, v.Offset), "unknown")
	}
}

// sniff names content that is of no use as a base, for the sake of the error.
func sniff(r io.ReaderAt, offset int64) string {
	for _, s := range []struct {
		at          int64
		magic, name string
	}{
		{0x438, "\x53\xef", "ext4"}, {0x10040, "_BHRfS_M", "btrfs"}, {0, "XFSB", "xfs"}, {0, "hsqs", "squashfs"},
		{0x400, "\x10\x20\xf5\xf2", "f2fs"}, {0x400, "\xe2\xe1\xf5\xe0", "erofs"}, {0, "LUKS\xba\xbe", "luks"},
		{0x218, "LVM2 001", "lvm"}, {0xff6, "SWAPSPACE2", "swap"}, {3, "NTFS    ", "ntfs"}, {3, "EXFAT   ", "exfat"},
		{0x8001, "CD001", "iso9660"}, {0x52, "FAT32   ", "fat"}, {0x36, "FAT1", "fat"},
	} {
		found := make([]byte, len(s.magic))
		if _, err := r.ReadAt(found, offset+s.at); err == nil && string(found) == s.magic {
			return s.name
		}
	}
	return ""
}
