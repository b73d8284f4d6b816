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

// Mount puts the data disk, the binds and the required mounts in place, going
// on from wherever an earlier call stopped. Once they are, it only reads.
// It returns the device that holds the data, such as /dev/sda.
//
// It never takes down a pulled disk's mounts, which containers may be using:
// after reason.DataDiskMissing the caller stops those and calls Release.
func (m *Manager) Mount(ctx context.Context) (device string, _ error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	sys, card, err := m.look()
	if err != nil {
		return "", err
	}
	if card.Format == nil && m.checkMounts(sys, card) == nil {
		return dataDevice(sys), cmp.Or(writeFailure(m.makeDirs()), m.mountPaths(ctx), m.mountAllRequired(ctx))
	}
	// The loop device of a look that was cut short would pass for a second disk.
	if err := m.unmount(ctx, peekDir); err != nil {
		return "", err
	}
	for _, step := range []func(context.Context) error{m.mountData, m.mountBinds, m.mountPaths, m.mountAllRequired} {
		if err := step(ctx); err != nil {
			return "", err
		}
	}
	if sys, card, err = m.look(); err != nil {
		return "", err
	}
	if err := m.checkMounts(sys, card); err != nil {
		return "", err
	}
	return dataDevice(sys), nil
}

// Release takes down the binds and the data mount, dead or alive, with all that
// is mounted under them. It deletes nothing, and does nothing if none is mounted.
func (m *Manager) Release(ctx context.Context) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	sys, err := blockdev.Read(m.host.Root)
	if err != nil {
		return err
	}
	for _, dir := range Bound(sys) {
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
		if err := m.host.StopUnit(ctx, b.Unit); err != nil {
			return fmt.Errorf("stop %s: %w", b.Unit, err)
		}
	}
	return m.unmount(ctx, paths.DataMount)
}

func (m *Manager) mountData(ctx context.Context) error {
	sys, card, err := m.look()
	if err != nil {
		return err
	}
	if pulled(sys) {
		return missing(card)
	}
	if card.Format == nil && m.checkData(sys, card) == nil {
		return writeFailure(m.makeDirs())
	}
	v, err := m.choose(ctx, sys, card)
	if err != nil {
		return err
	}
	var uuid string
	if v == nil {
		err = m.useRoot(ctx, sys)
	} else {
		uuid, err = v.uuid, m.attach(ctx, sys, card, *v)
	}
	if err != nil {
		return err
	}
	if err := writeFailure(m.prepare(sys, card, uuid)); err != nil {
		return err
	}
	return m.rememberData(uuid)
}

func (m *Manager) useRoot(ctx context.Context, sys *blockdev.System) error {
	if mount, ok := sys.MountedAt(paths.DataMount); ok {
		return reason.DataInTheWay.Errorf("%s is mounted at %s; unmount it, or name it in storage.data.", deviceName(sys, mount), paths.DataMount)
	}
	if err := m.finishVacating(ctx); err != nil {
		return err
	}
	if err := m.judge(sys, "The root filesystem", sys.Follow(paths.DataMount)); err != nil {
		return err
	}
	if _, err := m.readMarker(paths.DataMarker, "The root filesystem"); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	m.setImmutable(ctx, paths.DataMount, false)
	return nil
}

// prepare lays out the data disk. The marker comes last, since the binds' units wait for it.
func (m *Manager) prepare(sys *blockdev.System, card Card, uuid string) error {
	if err := m.makeDirs(); err != nil {
		return err
	}
	_, unmarked := os.Stat(m.path(paths.DataMarker))
	firstMeeting := unmarked != nil || card.DataUUID == "" && !card.OnRoot
	if err := m.carry(sys, firstMeeting); err != nil {
		return err
	}
	return writeState(m, paths.DataMarker, marker{Version: stateVersion, Key: m.key, UUID: uuid})
}

func (m *Manager) makeDirs() error {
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

func (m *Manager) mountBinds(ctx context.Context) error {
	sys, err := blockdev.Read(m.host.Root)
	if err != nil {
		return err
	}
	for _, b := range paths.Binds {
		if _, ok := sys.MountedAt(b.Target); ok {
			continue
		}
		if err := m.checkNothingHidden(b.Target); err != nil {
			return err
		}
		if err := m.makeMountPoint(ctx, b.Target); err != nil {
			return err
		}
		if err := m.host.StartUnit(ctx, b.Unit); err != nil {
			return reason.MountMissing.Errorf("Starting %s failed: %v.", b.Unit, err)
		}
	}
	return nil
}

func dataDevice(sys *blockdev.System) string { return deviceName(sys, holding(sys, paths.DataMount)) }
