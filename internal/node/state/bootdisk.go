//go:build linux

package state

import (
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// BootDisk keeps the writes to it that have failed. They are only a warning: worn SD
// cards turn read-only, and all that a member needs is on its data disk.
type BootDisk struct {
	host   host.Host
	failed map[string]error
}

// Note records the outcome of a write. what completes "cannot".
func (b *BootDisk) Note(what string, err error) {
	if err == nil {
		delete(b.failed, what)
		return
	}
	if b.failed[what] == nil {
		b.host.Log.Warn("cannot "+what, "error", err)
	}
	b.failed[what] = err
}

// Warning tells of a boot disk that takes no writes, even if none has been needed yet.
func (b *BootDisk) Warning() error {
	var stat unix.Statfs_t
	err := unix.Statfs(b.host.Path(paths.Manifest), &stat)
	switch {
	case err == nil && stat.Flags&unix.ST_RDONLY != 0:
		return reason.BootDiskUnwritable.Errorf("It is mounted read-only.")
	case err == nil && (stat.Blocks > 0 && stat.Bavail == 0 || stat.Files > 0 && stat.Ffree == 0):
		return reason.BootDiskUnwritable.Errorf("It is full.")
	case len(b.failed) > 0:
		return reason.BootDiskUnwritable.Errorf("The node cannot %s.", slices.Sorted(maps.Keys(b.failed))[0])
	}
	return nil
}
