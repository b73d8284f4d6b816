//go:build linux

package firstboot

import (
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// onCard records the outcome of a write to the boot disk. A failure is only a warning: worn cards
// turn read-only, and all that a member needs is on its data disk.
func (n *node) onCard(what string, err error) {
	if err == nil {
		delete(n.cardErrs, what)
		return
	}
	if n.cardErrs[what] == nil {
		n.Log.Warn("cannot "+what, "error", err)
	}
	if n.cardErrs == nil {
		n.cardErrs = map[string]error{}
	}
	n.cardErrs[what] = err
}

// cardWarning tells of a boot disk that takes no writes, even if none has been needed yet.
func (n *node) cardWarning() error {
	var fs unix.Statfs_t
	err := unix.Statfs(n.path(paths.Manifest), &fs)
	switch {
	case err == nil && fs.Flags&unix.ST_RDONLY != 0:
		return reason.BootDiskUnwritable.Errorf("It is mounted read-only.")
	case err == nil && (fs.Blocks > 0 && fs.Bavail == 0 || fs.Files > 0 && fs.Ffree == 0):
		return reason.BootDiskUnwritable.Errorf("It is full.")
	case len(n.cardErrs) > 0:
		return reason.BootDiskUnwritable.Errorf("The node cannot %s.", slices.Min(slices.Collect(maps.Keys(n.cardErrs))))
	}
	return nil
}

// hostWarnings are the faults of the machine itself that do not stop the node.
func (n *node) hostWarnings() []error {
	return slices.DeleteFunc([]error{n.cardWarning(), n.clock.skew}, func(err error) bool { return err == nil })
}
