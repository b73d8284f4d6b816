package flash

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/image/disk"
	"github.com/prole-image/prole-image/internal/image/ext4"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

const (
	findIt   = "`prole-image flash` lists the removable disks"
	unlockIt = "slide the card's lock switch towards its contacts, and put it in again; a worn-out card locks itself"
)

// Disk is a disk as the operating system describes it, or a file that stands for one.
type Disk struct {
	Path, Model string
	Size        int64
	// Labels are those of the filesystems on it.
	Labels []string
	// Mounts are the places where this computer has them.
	Mounts []string
	// Fixed is set for hardware that is built into this computer.
	Fixed bool

	// node is what is opened to write it.
	node       string
	sectorSize int64
	removable  bool
	readOnly   bool
	// partOf names the disks below it, if it is a partition or a volume.
	partOf []string
	// holder is what uses it other than by a mount.
	holder string
	// unmount is the command that takes its Mounts away.
	unmount string
	// backing is the file behind a loop device.
	backing fs.FileInfo
	// eject, on Linux, is set for a disk that can be pulled.
	eject func(open *os.File) error
}

type system interface {
	// disks lists the whole disks.
	disks(ctx context.Context) ([]Disk, error)
	// describe takes a device node or a regular file, with symlinks resolved.
	describe(ctx context.Context, path string, info fs.FileInfo) (Disk, error)
}

// Removable lists the cards and USB disks that are plugged in, apart from one that this computer runs from.
func Removable(ctx context.Context) ([]Disk, error) {
	if err := Supported(); err != nil {
		return nil, err
	}
	return removable(ctx, thisSystem())
}

func removable(ctx context.Context, sys system) ([]Disk, error) {
	disks, err := sys.disks(ctx)
	if err != nil {
		return nil, hint.With(fmt.Errorf("list the disks: %w", err),
			"find the card with lsblk or `diskutil list`, and name it")
	}
	unfit := func(d Disk) bool { return !d.removable || d.Size == 0 || d.systemMount() != "" }
	return slices.DeleteFunc(disks, unfit), nil
}

// systemMount returns a mount of the disk that this computer cannot run without, or "".
func (d Disk) systemMount() string {
	points := []string{"/", "/usr", "/var", "/home", "/nix", "/sysroot", "/boot", "/efi", "/cdrom", "/run/live/medium"}
	for _, point := range d.Mounts {
		if slices.Contains(points, point) || slices.Contains([]string{"/boot", "/System/Volumes"}, path.Dir(point)) {
			return point
		}
	}
	return ""
}

// refusal says why the disk may not take the image, whatever it holds, or returns nil.
func (d Disk) refusal(image *Image) error {
	refuse := func(next, format string, args ...any) error {
		return hint.With(fmt.Errorf("%s %s", d.Path, fmt.Sprintf(format, args...)), "%s", next)
	}
	switch {
	case d.systemMount() != "":
		return refuse(findIt, "is this computer's system disk: it holds %s", d.systemMount())
	case len(d.partOf) > 0:
		return refuse("name the whole disk, if all of it may be erased",
			"is a partition or volume of %s, and an image takes a whole disk", strings.Join(d.partOf, " and "))
	case len(d.Mounts) > 0:
		return refuse("if it is the right disk, run: "+d.unmount, "is mounted at %s", strings.Join(d.Mounts, " and "))
	case d.holder != "":
		return refuse("if it is the right one, end that use and run this again", "is busy: %s", d.holder)
	case d.Size == 0 && d.sectorSize != 0:
		return refuse("put a card in; "+findIt, "has no card in it")
	case d.readOnly:
		return refuse(unlockIt, "is write-protected")
	case d.sectorSize > sector:
		return refuse("use another disk or enclosure",
			"has sectors of %d bytes, and the image is partitioned for %d", d.sectorSize, sector)
	case d.Size < image.Least:
		return refuse("use a larger one", "is too small: it holds %d bytes, and the image needs %d",
			d.Size, image.Least)
	}
	return nil
}

// Volume is a partition of a target, or, with the number 0, a filesystem that fills it.
type Volume struct {
	disk.Partition
	Node NodeData
}

// NodeData says whether a volume is where a node keeps its state.
type NodeData int

const (
	NoNode NodeData = iota
	DataDisk
	// DataOnRoot is a system that is its own data disk.
	DataOnRoot
	// MaybeData is what a node can keep its data on, and what we cannot look into.
	MaybeData
)

// Warning says what flashing would cost. It follows the name of the disk.
func (n NodeData) Warning() string {
	const erases = "erases the node: its key, its k3s state and its volumes"
	switch n {
	case DataOnRoot:
		return "holds a node whose root is its data disk, so a reflash " + erases
	case MaybeData:
		return "holds xfs, btrfs, LVM or LUKS. If that is a node's data disk, flashing it " + erases
	}
	return "is a node's data disk, so flashing it " + erases
}

func readVolumes(r *io.SectionReader) ([]Volume, error) {
	partitions, err := disk.Contents(r)
	if err != nil {
		return nil, err
	}
	volumes := make([]Volume, len(partitions))
	for i, p := range partitions {
		volumes[i].Partition = p
		switch p.Type {
		case "ext4":
			if err := volumes[i].findNode(r); err != nil {
				return nil, err
			}
		case "xfs", "btrfs", "lvm", "luks":
			volumes[i].Node = MaybeData
		}
	}
	return volumes, nil
}

// findNode believes the superblock first, which can be read however damaged or new the rest is.
func (v *Volume) findNode(r io.ReaderAt) error {
	const labelAt, labelSize, lastMountSize = 1024 + 0x78, 16, 64
	var names [labelSize + lastMountSize]byte
	if _, err := r.ReadAt(names[:], v.Offset+labelAt); err != nil {
		return err
	}
	label, _, _ := bytes.Cut(names[:labelSize], []byte{0})
	lastMount, _, _ := bytes.Cut(names[labelSize:], []byte{0})
	v.Label = string(label)
	if paths.DataLabel.Match(label) || string(lastMount) == paths.DataMount {
		v.Node = DataDisk
		return nil
	}
	if files, err := ext4.Open(r, v.Offset, v.Size); err == nil {
		has := func(path string) bool { _, err := files.Lstat(strings.TrimPrefix(path, "/")); return err == nil }
		switch {
		case has(paths.DataMarker):
			v.Node = DataOnRoot
		case has(strings.TrimPrefix(paths.DataMarker, paths.DataMount)):
			v.Node = DataDisk
		}
	}
	return nil
}
