//go:build linux

package storage

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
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
		m.journal.keep(ctx, sys)
		err := cmp.Or(writeFailure(makeDirs(m.host)), m.mover.mountPaths(ctx), m.mounter.mountAllRequired(ctx))
		return dataDevice(sys), err
	}
	// The loop device of a look that was cut short would pass for a second disk.
	if err := m.replacer.cleanUp(ctx); err != nil {
		return "", err
	}
	for _, step := range []func(context.Context) error{
		m.mounter.mountData, m.keepJournal, m.mounter.mountBinds, m.mover.mountPaths, m.mounter.mountAllRequired,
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

func (m *Manager) keepJournal(ctx context.Context) error {
	sys, err := blockdev.Read(m.host.Root)
	if err == nil {
		m.journal.keep(ctx, sys)
	}
	return err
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
	if err := releaseBinds(ctx, m, sys); err != nil {
		return err
	}
	return m.unmount(ctx, paths.DataMount)
}

// unmountContainers takes away the roots of containers that were killed, which still hold the data disk.
func unmountContainers(ctx context.Context, m *machine, sys *blockdev.System) error {
	for _, point := range sys.MountPointsUnder("/run/k3s") {
		if err := m.unmount(ctx, point); err != nil {
			return err
		}
	}
	return nil
}

func releaseBinds(ctx context.Context, m *machine, sys *blockdev.System) error {
	if err := releaseJournal(ctx, m, sys); err != nil {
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
	return nil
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

// dataFilesystems gives, for each type that may hold the data, the options to
// use it with and the options that keep it from replaying its journal.
var dataFilesystems = map[string]struct{ use, peek string }{
	"ext4":  {"noatime,errors=remount-ro", "noload"},
	"xfs":   {"noatime,nouuid", "norecovery,nouuid"}, // the dead mount of a pulled disk may still hold the UUID
	"btrfs": {"noatime", "rescue=nologreplay"},
}

const peekDir = paths.RunDir + "/peek"

// refusal is an error that took a check or a mount to reach. It stands until
// the disk changes, which leaves the disk free for its owner to run fsck on.
type refusal struct {
	state string
	err   error
}

// attach mounts v at paths.DataMount, unless it turns out not to be this node's to use.
func (m *mounter) attach(ctx context.Context, sys *blockdev.System, saved BootRecord, v volume) error {
	if mount, ok := sys.MountedAt(paths.DataMount); ok {
		if devices, _ := sys.DevicesOf(mount); !slices.Contains(devices, v.Device) {
			return reason.DataDiskMissing.Errorf("%s is mounted at %s in place of %s.",
				deviceName(sys, mount), paths.DataMount, v.Path())
		}
		return m.keepIfOurs(ctx, v)
	}
	if paths.DataLabel.MatchString(v.label) && v.label != m.host.label() {
		return reason.DataDiskForeign.Errorf("%s was set up under another cluster key.", v.Path())
	}
	err := m.guard.checkMedia(sys, v.Path(), sys.FollowDevice(v.Device))
	if claimed := reason.Is(err, reason.DataOnRemovable) && isClaimedStick(v.uuid); err != nil && !claimed {
		return err
	}
	if _, ok := dataFilesystems[v.fsType]; !ok || v.uuid == "" {
		return reason.DataDiskUnusable.Errorf("%s holds no ext4, xfs or btrfs filesystem with a UUID.", v.Path())
	}
	if v.ReadOnly() {
		return reason.DataDiskReadOnly.Errorf("%s is write-protected.", v.Path())
	}
	return m.unlessRefused(v, func() error { return m.checkAndMount(ctx, sys, saved, v) })
}

// unlessRefused calls try, unless v is just as it was when it was last refused.
func (m *mounter) unlessRefused(v volume, try func() error) error {
	if m.refused.err != nil && m.refused.state == m.host.stateOf(v) {
		return m.refused.err
	}
	err := try()
	if disowned(err) || reason.Is(err, reason.DataDiskDamaged) {
		m.refused = refusal{m.host.stateOf(v), err}
	}
	return err
}

func (m *mounter) checkAndMount(ctx context.Context, sys *blockdev.System, saved BootRecord, v volume) error {
	if err := m.host.prepareMountPoint(ctx, paths.DataMount); err != nil {
		return err
	}
	defer m.host.keepUdevOff(ctx, v.Device)()
	// A filesystem that is mounted elsewhere has been written to already, and cannot be checked.
	if len(sys.MountPointsOf(v.Device)) == 0 {
		if v.label != m.host.label() && v.uuid != saved.DataUUID {
			if _, err := m.host.peek(ctx, v); err != nil {
				return err
			}
		}
		if err := m.fsck(ctx, v); err != nil {
			return err
		}
	}
	options := dataFilesystems[v.fsType].use
	if err := m.host.mount(ctx, v.fsType, options, m.host.path(v.Path()), paths.DataMount); err != nil {
		return reason.DataDiskUnusable.Errorf("Mounting %s failed: %v.", v.Path(), err)
	}
	m.host.Log.Info("mounted the data disk", "device", v.Path(), "uuid", v.uuid)
	return m.keepIfOurs(ctx, v)
}

// keepIfOurs unmounts the data disk again if its marker says to leave it alone.
func (m *mounter) keepIfOurs(ctx context.Context, v volume) error {
	_, err := m.host.readMarker(paths.DataMarker, v.Path())
	if disowned(err) {
		if err := m.host.unmount(ctx, paths.DataMount); err != nil {
			return err
		}
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func disowned(err error) bool {
	return reason.Is(err, reason.DataDiskForeign) || reason.Is(err, reason.StateFromNewerNode)
}

// peek reads the marker of a filesystem whose label does not say whose it is.
// A read-only mount alone still tidies orphaned files; a read-only loop device lets nothing through.
func (m *machine) peek(ctx context.Context, v volume) (marked bool, _ error) {
	if err := atomicfile.MkdirAll(m.path(peekDir), 0o700); err != nil {
		return false, err
	}
	options := "ro,loop," + dataFilesystems[v.fsType].peek
	if err := m.mount(ctx, v.fsType, options, m.path(v.Path()), peekDir); err != nil {
		return false, reason.DataDiskUnusable.Errorf("Mounting %s read-only failed: %v.", v.Path(), err)
	}
	_, markerErr := m.readMarker(markerUnder(peekDir), v.Path())
	if err := m.unmount(ctx, peekDir); err != nil || errors.Is(markerErr, fs.ErrNotExist) {
		return false, err
	}
	return markerErr == nil, markerErr
}

// fsck makes the repairs that are safe unasked, and returns at once for a clean
// filesystem. xfs and btrfs do the same by themselves as they are mounted.
func (m *mounter) fsck(ctx context.Context, v volume) error {
	if v.fsType != "ext4" {
		return nil
	}
	const repaired, faultsLeft = 1 | 2, 4
	out, err := m.host.Run(ctx, "e2fsck", "-p", m.host.path(v.Path()))
	switch status := exitStatus(err); {
	case err == nil:
	case status > 0 && status&^repaired == 0:
		m.host.Log.Warn("repaired a filesystem", "device", v.Path(), "e2fsck", string(out))
	case status > 0 && status&faultsLeft != 0:
		m.host.Log.Error("a filesystem needs repair", "device", v.Path(), "e2fsck", string(out))
		return reason.DataDiskDamaged.Errorf("Run `e2fsck -f %s`.", v.Path())
	default:
		return reason.DataDiskUnusable.Errorf("Checking %s failed: %v.", v.Path(), err)
	}
	return nil
}

// stateOf changes when v is replugged or its superblock is written.
func (m *machine) stateOf(v volume) string {
	const pastSuperblocks = 128 << 10
	head, err := m.readAt(v.Device, 0, pastSuperblocks)
	return fmt.Sprintf("%s %s %x %v", v.Name, v.Sequence(), sha256.Sum256(head), err)
}
