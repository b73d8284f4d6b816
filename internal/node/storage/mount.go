//go:build linux

package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// mounter mounts the data disk, its binds and the required mounts.
type mounter struct {
	host    *machine
	guard   guard
	prober  *prober
	chooser *chooser
	refused refusal
}

// Mount puts the data disk, the binds and the required mounts in place, going
// on from wherever an earlier call stopped. Once they are, it only reads.
// It returns the device that holds the data, such as /dev/sda.
//
// It never takes down a pulled disk's mounts, which containers may be using:
// after reason.DataDiskMissing the caller stops those and calls Release.
func (m *Manager) Mount(ctx context.Context) (device string, _ error) {
	if err := m.busy.Acquire(ctx, 1); err != nil {
		return "", err
	}
	defer m.busy.Release(1)
	sys, saved, err := m.host.look()
	if err != nil {
		return "", err
	}
	if saved.Format == nil && m.guard.checkMounts(sys, saved) == nil {
		err := cmp.Or(writeFailure(makeDirs(m.host)), m.mover.mountPaths(ctx), m.mounter.mountAllRequired(ctx))
		return dataDevice(sys), err
	}
	// The loop device of a look that was cut short would pass for a second disk.
	if err := m.host.unmount(ctx, peekDir); err != nil {
		return "", err
	}
	for _, step := range []func(context.Context) error{
		m.mounter.mountData, m.mounter.mountBinds, m.mover.mountPaths, m.mounter.mountAllRequired,
	} {
		if err := step(ctx); err != nil {
			return "", err
		}
	}
	sys, saved, err = m.host.look()
	if err != nil {
		return "", err
	}
	if err := m.guard.checkMounts(sys, saved); err != nil {
		return "", err
	}
	return dataDevice(sys), nil
}

// Release takes down the binds and the data mount, dead or alive, with all that
// is mounted under them. It deletes nothing, and does nothing if none is mounted.
// Behind long work it returns ErrBusy.
func (m *Manager) Release(ctx context.Context) error {
	if err := m.lock(ctx, releaseWait); err != nil {
		return err
	}
	defer m.busy.Release(1)
	return release(ctx, m.host)
}

func release(ctx context.Context, m *machine) error {
	sys, err := blockdev.Read(m.Root)
	if err != nil {
		return err
	}
	for _, dir := range boundDirs(sys) {
		if err := m.unmount(ctx, dir); err != nil {
			return err
		}
	}
	for _, b := range paths.Binds {
		if _, ok := sys.MountedAt(b.Target); !ok {
			continue
		}
		// systemd's own unmount would wait for each pod's volume, and fail on a busy one.
		if err := m.unmount(ctx, b.Target); err != nil {
			return err
		}
		if err := m.StopUnit(ctx, b.Unit); err != nil {
			return fmt.Errorf("stop %s: %w", b.Unit, err)
		}
	}
	return m.unmount(ctx, paths.DataMount)
}

func (m *mounter) mountData(ctx context.Context) error {
	sys, saved, err := m.host.look()
	if err != nil {
		return err
	}
	if pulled(sys) {
		return missing(saved)
	}
	if saved.Format == nil && m.guard.checkData(sys, saved) == nil {
		return writeFailure(makeDirs(m.host))
	}
	v, err := m.chooser.choose(ctx, sys, saved)
	if err != nil {
		return err
	}
	var uuid string
	if v == nil {
		err = m.useRoot(ctx, sys)
	} else {
		uuid, err = v.uuid, m.attach(ctx, sys, saved, *v)
	}
	if err != nil {
		return err
	}
	if err := writeFailure(m.prepare(sys, saved, uuid)); err != nil {
		return err
	}
	return m.host.rememberData(uuid)
}

func (m *mounter) useRoot(ctx context.Context, sys *blockdev.System) error {
	if mount, ok := sys.MountedAt(paths.DataMount); ok {
		return reason.DataInTheWay.Errorf("%s is mounted at %s; unmount it, or name it in storage.data.",
			deviceName(sys, mount), paths.DataMount)
	}
	if err := finishVacating(ctx, m.host); err != nil {
		return err
	}
	if err := m.guard.checkMedia(sys, "The root filesystem", sys.Follow(paths.DataMount)); err != nil {
		return err
	}
	_, err := m.host.readMarker(paths.DataMarker, "The root filesystem")
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	m.host.setImmutable(ctx, paths.DataMount, false)
	return nil
}

// prepare lays out the data disk. The marker comes last, since the binds' units wait for it.
func (m *mounter) prepare(sys *blockdev.System, saved BootRecord, uuid string) error {
	if err := makeDirs(m.host); err != nil {
		return err
	}
	_, unmarked := os.Stat(m.host.path(paths.DataMarker))
	firstMeeting := unmarked != nil || saved.DataUUID == "" && !saved.OnRoot
	if err := carry(m.host, sys, firstMeeting); err != nil {
		return err
	}
	return m.host.writeMarker(paths.DataMount, uuid)
}

func makeDirs(m *machine) error {
	for _, b := range paths.Binds {
		if err := atomicfile.MkdirAll(m.path(b.Source), 0o755); err != nil {
			return err
		}
	}
	return atomicfile.MkdirAll(m.path(paths.NodeDir), 0o700)
}

// writeFailure gives a failed write to the data disk its code.
func writeFailure(err error) error {
	switch {
	case errors.Is(err, syscall.ENOSPC):
		return reason.DataDiskFull.Errorf("%s cannot be set up.", paths.DataDir)
	case errors.Is(err, syscall.EROFS):
		return reason.DataDiskReadOnly.Errorf("%s cannot be set up.", paths.DataDir)
	}
	return err
}

func (m *mounter) mountBinds(ctx context.Context) error {
	sys, err := blockdev.Read(m.host.Root)
	if err != nil {
		return err
	}
	for _, b := range paths.Binds {
		if _, ok := sys.MountedAt(b.Target); ok {
			continue
		}
		if err := m.guard.checkNothingHidden(b.Target); err != nil {
			return err
		}
		if err := m.host.makeMountPoint(ctx, b.Target); err != nil {
			return err
		}
		if err := m.host.StartUnit(ctx, b.Unit); err != nil {
			return reason.MountMissing.Errorf("Starting %s failed: %v.", b.Unit, err)
		}
	}
	return nil
}

func dataDevice(sys *blockdev.System) string { return deviceName(sys, holding(sys, paths.DataMount)) }
