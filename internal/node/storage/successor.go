//go:build linux

package storage

import (
	"context"
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// After a move, a freshly flashed boot disk must tell the new data disk from the old, though either may be away and the
// old may take no writes. So each says it, in what blkid reads: the new one's UUID ends in a hash of the end of the old
// one's, and the old one's label is a hash of the new one's UUID. The first counts only once the new disk has lost
// copyLabel. Both labels change after the boot disk's record, and before anything runs on the new disk.
const (
	copyLabel = "prole-copy"
	uuidEnd   = 12
	mostMoves = 100
)

var movedLabel = regexp.MustCompile(`^moved-[0-9a-f]{6}$`) // xfs allows 12 bytes

func labelFor(successor string) string {
	return fmt.Sprintf("moved-%.3x", sha256.Sum256([]byte(successor)))
}

// nextEnd is how the UUID of the disk that replaces this one ends.
func nextEnd(uuid string) string {
	return fmt.Sprintf("%.6x", sha256.Sum256([]byte(strings.ToLower(uuid[max(0, len(uuid)-uuidEnd):]))))
}

// descends reports whether the filesystem newer was made by one or more moves from older.
func descends(newer, older string) bool {
	for moves := 0; moves < mostMoves && older != ""; moves++ {
		if older = nextEnd(older); strings.HasSuffix(newer, older) {
			return true
		}
	}
	return false
}

func (v volume) replaces(old volume) bool {
	return descends(v.uuid, old.uuid) && (v.label != copyLabel || old.label == labelFor(v.uuid))
}

func volumesWhere(disks []disk, keep func(volume) bool) (kept []volume) {
	for _, d := range disks {
		kept = append(kept, slices.DeleteFunc(d.volumes(), func(v volume) bool { return !keep(v) })...)
	}
	return kept
}

func isMoved(v volume) bool { return movedLabel.MatchString(v.label) }

// latest is only, with each volume whose data has been moved giving way to the one that has it now.
func latest(disks []disk, found []volume, mark string, none error) (*volume, error) {
	var current []volume
	for i := 0; i < len(found); i++ {
		v := found[i]
		newer := volumesWhere(disks, func(other volume) bool { return other.replaces(v) })
		switch {
		case slices.ContainsFunc(found[:i], func(seen volume) bool { return seen.Name == v.Name }):
		case len(newer) > 0:
			found = append(found, newer...)
		case isMoved(v):
			none = reason.DataDiskMissing.Errorf("Waiting for the disk that the data of %s was moved to.", v.Name)
		case v.Name != "":
			current = append(current, v)
		}
	}
	return only(current, mark, none)
}

// findData is find. For a UUID that is not there it gives a volume with no device, whose successor may be.
func findData(sys *blockdev.System, disks []disk, spec string) []volume {
	found := find(sys, disks, spec)
	if uuid, ok := strings.CutPrefix(spec, "UUID="); ok && len(found) == 0 {
		return []volume{{signature: signature{uuid: strings.Trim(uuid, `"`)}}}
	}
	return found
}

// findNamed is findData for storage.data. A disk that was claimed in place of the one that it names goes first,
// since a path such as /dev/sda may have passed to any other.
func (m *machine) findNamed(sys *blockdev.System, disks []disk, spec string) []volume {
	claimed := volumesWhere(disks, func(v volume) bool {
		return v.label == m.label() && len(v.uuid) > specMarkAt &&
			strings.HasPrefix(v.uuid[specMarkAt:], specMark(spec))
	})
	if len(claimed) > 0 {
		return claimed
	}
	return findData(sys, disks, spec)
}

// finishMove gives the labels that a move to v has still to give. An old disk that takes none is tried at each boot.
func (m *machine) finishMove(ctx context.Context, disks []disk, v *volume) error {
	stale := func(old volume) bool { return descends(v.uuid, old.uuid) && !isMoved(old) }
	for _, old := range volumesWhere(disks, stale) {
		if err := m.relabel(ctx, old, labelFor(v.uuid)); err != nil {
			m.Log.Warn("cannot mark a former data disk", "device", old.Path(), "error", err)
		}
	}
	if v.label != copyLabel {
		return nil
	}
	if mark, err := readState[marker](m, paths.DataMarker); err == nil && mark.UUID == "" {
		if err := atomicfile.Rename(m.path(paths.DataMount), m.path(rootAside(v.uuid))); err != nil {
			return err
		}
	}
	if err := m.relabel(ctx, *v, m.newLabel()); err != nil {
		return reason.DataDiskUnusable.Errorf("Labelling %s failed: %v.", v.Path(), err)
	}
	v.label = m.newLabel()
	return nil
}

// rootAside is where data that was on root stays, after its move to the filesystem uuid.
func rootAside(uuid string) string { return fmt.Sprintf("%s.%s", paths.DataMount, labelFor(uuid)) }

func (m *machine) relabel(ctx context.Context, v volume, label string) error {
	device := m.path(v.Path())
	switch v.fsType {
	case "xfs":
		return m.run(ctx, "xfs_admin", "-L", label, device)
	case "btrfs":
		return m.run(ctx, "btrfs", "filesystem", "label", device, label)
	}
	defer m.keepUdevOff(ctx, v.Device)()
	return m.run(ctx, "e2label", device, label)
}

// newLabel is for a data disk that this node makes. It lets a freshly flashed boot disk find that.
func (m *machine) newLabel() string {
	const longest = 16
	named, ok := strings.CutPrefix(m.cfg.Data, "LABEL=")
	if named = strings.Trim(named, `"`); ok && len(named) <= longest {
		return named
	}
	return m.label()
}
