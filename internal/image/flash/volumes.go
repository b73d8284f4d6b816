package flash

import (
	"bytes"
	"io"
	"strings"

	"github.com/prole-image/prole-image/internal/image/disk"
	"github.com/prole-image/prole-image/internal/image/ext4"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// Volume is a partition of a target, or, with the number 0, a filesystem that fills it.
type Volume struct {
	disk.Partition
	Node NodeData
}

// NodeData says whether a volume is where a node keeps its state.
type NodeData int

// The kinds of NodeData.
const (
	NoNode NodeData = iota
	DataDisk
	// DataOnRoot is a system that is its own data disk.
	DataOnRoot
)

// Warning says what flashing would cost. It follows the name of the disk.
func (n NodeData) Warning() string {
	const erases = "erases the node: its key, its k3s state and its volumes"
	if n == DataOnRoot {
		return "holds a node whose root is its data disk, so a reflash " + erases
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
		if p.Type == "ext4" {
			if err := volumes[i].findNode(r); err != nil {
				return nil, err
			}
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
