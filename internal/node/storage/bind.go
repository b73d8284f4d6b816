//go:build linux

package storage

import (
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/node/trial"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// programOnTrial reports whether an undo may yet bring back an older program, which would not bind what this one moves.
func (m *mover) programOnTrial() bool {
	j, err := trial.At(m.host.Root).Read()
	return err != nil || j != nil && j.NewBinary && j.State != trial.Confirmed
}

// mountPaths binds the further directories at which the boot disk has no data, and leaves the others to MovePaths.
func (m *mover) mountPaths(ctx context.Context) error {
	sys, saved, err := m.host.look()
	if err != nil {
		return err
	}
	all, err := m.guard.furthers(sys, saved)
	if err != nil {
		return err
	}
	var waiting []string
	for _, f := range all {
		if slices.ContainsFunc(waiting, func(parent string) bool { return blockdev.Within(f.Target, parent) }) {
			continue
		}
		done, err := m.mountPath(ctx, sys, f)
		if err != nil {
			return err
		}
		if !done {
			waiting = append(waiting, f.Target)
		}
	}
	return nil
}

func (m *mover) mountPath(ctx context.Context, sys *blockdev.System, f further) (done bool, _ error) {
	switch f.placing {
	case ownersMount:
		return true, m.giveWay(ctx, sys, f)
	case unbound:
		file, err := m.dataOnBootDisk(ctx, f)
		if file != "" || err != nil {
			return false, err
		}
		return true, m.bind(ctx, f.Bind)
	case unmoved:
		// A pod may have even an empty directory mounted, and would go on writing there.
		if !m.host.absent(f.Target) || m.programOnTrial() {
			return false, nil
		}
		err := atomicfile.MkdirAll(m.host.path(f.Target), 0o755)
		if err == nil {
			err = atomicfile.MkdirAll(m.host.path(f.Source), 0o755)
		}
		if unwritable(err) {
			return false, nil // then no pod can write there either, or the disk's health says why
		} else if err != nil {
			return false, err
		}
		return true, m.bind(ctx, f.Bind)
	}
	return true, nil
}

// giveWay lets a mount of the owner's take a directory over, unless the data disk has files for it.
func (m *mover) giveWay(ctx context.Context, sys *blockdev.System, f further) error {
	if !m.host.absent(f.Source) {
		if file, err := m.host.firstFile(f.Source, anyFile); err != nil {
			return err
		} else if file != "" {
			return reason.DataInTheWay.Errorf("The mount at %s would hide the data disk's %s, which is in %s.",
				f.under, f.Target, f.Source)
		}
		if slices.Contains(boundDirs(sys), f.Target) && m.guard.checkBind(sys, f.Bind) == nil {
			if err := m.host.unmount(ctx, f.Target); err != nil {
				return err
			}
		}
		if err := os.RemoveAll(m.host.path(f.Source)); err != nil {
			return err
		}
	}
	if _, mounted := sys.MountedAt(f.under); mounted || m.guard.isRequired(sys, f.under) {
		return nil
	}
	return m.host.startMountUnit(ctx, f.under)
}

func (m *mover) bind(ctx context.Context, b paths.Bind) error {
	if err := m.clearWay(ctx, b.Target); err != nil {
		return err
	}
	if err := m.host.makeMountPoint(ctx, b.Target); err != nil {
		return err
	}
	// The options are those of the binds' units.
	if err := m.host.mount(ctx, "none", "bind,private,shared", m.host.path(b.Source), b.Target); err != nil {
		return fmt.Errorf("bind %s to the data disk: %w", b.Target, err)
	}
	return nil
}
