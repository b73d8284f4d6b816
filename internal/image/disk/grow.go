package disk

import (
	"fmt"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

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
