//go:build linux

package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const (
	// copyDir is where the new disk is mounted for the copy. An old one that was not mounted goes to peekDir.
	copyDir = paths.RunDir + "/copy"
	// frozenFlag exists while a move has the data disk read-only, so that a later process can undo that.
	frozenFlag = paths.RunDir + "/frozen"
)

// replacer moves all of the node's data to another disk. Its state is in the boot disk's record and the disks' labels.
type replacer struct {
	host      *machine
	guard     guard
	formatter formatter
	mover     *mover
}

// Replacements is Disks, with the reasons for which Replace would refuse each.
func (m *Manager) Replacements(ctx context.Context) ([]protocol.Disk, error) {
	return m.list(ctx, m.replacer.refusal)
}

// Replace erases a disk, copies the node's data there, compares it, and makes that the data disk, which the next Mount
// mounts. quiesce stops all that writes data. The switch is one write of the boot disk's record: until then the old
// disk is the node's and Replace can be run again, and after it Mount finishes the job. The old disk keeps its files.
func (m *Manager) Replace(ctx context.Context, name, fingerprint string, quiesce func() error) (protocol.Moved, error) {
	if err := m.lock(ctx, claimWait); err != nil {
		return protocol.Moved{}, err
	}
	defer m.busy.Release(1)
	d, err := m.shown(ctx, "move to", name, fingerprint, m.replacer.refusal)
	if err != nil {
		return protocol.Moved{}, err
	}
	if err := quiesce(); err != nil {
		return protocol.Moved{}, err
	}
	copied, err := m.replacer.copyTo(ctx, d)
	if err == nil {
		err = release(ctx, m.host)
	}
	if err := errors.Join(err, m.replacer.cleanUp(context.WithoutCancel(ctx))); err != nil {
		// cp has a line for each file that it cannot read.
		return protocol.Moved{}, fmt.Errorf("the node keeps its old disk: %.2000v", err) //nolint:errorlint // it is cut
	}
	return m.replacer.switchTo(ctx, copied)
}

func (r replacer) refusal(ctx context.Context, sys *blockdev.System, saved BootRecord, disks []disk, d disk) string {
	old := find(sys, disks, "UUID="+saved.DataUUID)
	switch {
	case holdsData(saved, d):
		return "the node's data is on it already"
	case len(old) > 1:
		return fmt.Sprintf("%s each have this node's UUID; unplug all but one", volumeNames(old))
	case len(old) == 0 && !saved.OnRoot:
		return "this node has no data disk to read; plug that in, or leave out --move to start the node anew"
	case holding(sys, paths.BootDiskDir).ReadOnly() || !r.host.absent(unsavedRecordFile):
		return "the boot disk takes no writes, so it would not remember the move; reboot the machine, and if " +
			"that does not help and the data is on another disk, flash a new boot disk first"
	}
	if len(old) == 1 {
		if point := r.alsoMountedAt(sys, old[0]); point != "" {
			return fmt.Sprintf("%s is also to be mounted at %s, which would go on using it; "+
				"take that out of fstab or storage.mounts first", old[0].Name, point)
		}
	}
	if why := r.guard.refusalOf(sys, d); why != "" {
		return why
	}
	// The size of data that is not mounted is known only once the node has stopped.
	if r.guard.checkData(sys, saved) == nil {
		if err := r.checkRoom(ctx, saved, paths.DataMount, d); err != nil {
			return err.Error()
		}
	}
	return ""
}

// alsoMountedAt returns a mount point at which the system or the config has v, or "".
func (r replacer) alsoMountedAt(sys *blockdev.System, v volume) string {
	mounts, _ := systemMounts(r.host.Root) // the guard reports a failure
	for _, required := range r.host.cfg.Mounts {
		mounts = append(mounts, systemMount{device: required.Device, point: required.Path})
	}
	for _, s := range mounts {
		if v.matches(sys, s.device) {
			return s.point
		}
	}
	return ""
}

func (r replacer) checkRoom(ctx context.Context, saved BootRecord, from string, d disk) (err error) {
	var used int64
	if saved.OnRoot {
		used, err = livefs.Size(ctx, r.host.path(from))
	} else {
		var st syscall.Statfs_t
		err = r.host.statfs(r.host.path(from), &st)
		used = int64(st.Blocks-st.Bfree) * int64(st.Bsize) //nolint:unconvert // Bsize has 32 bits on arm
	}
	// The filesystem takes some of the disk, and the kubelet evicts pods from one that is nearly full.
	if need := used + used/8 + smallestDisk/2; err == nil && d.size < need {
		return fmt.Errorf("it is too small: the node's data needs %s", decimalSize(need))
	}
	return err
}

// copyTo returns the filesystem that has a true copy.
func (r replacer) copyTo(ctx context.Context, d disk) (v volume, _ error) {
	m := r.host
	sys, saved, err := m.look()
	if err != nil {
		return v, err
	}
	from, err := r.source(ctx, sys, saved)
	if err != nil {
		return v, err
	}
	if err := r.checkRoom(ctx, saved, from, d); err != nil {
		return v, fmt.Errorf("%s was not erased, as %w", d.Name, err)
	}
	// The boot disk gets no record of this format, which would make the disk the node's.
	format := m.newFormat(d, isOn(sys.FollowDevice(d.Device), blockdev.Removable))
	if !saved.OnRoot {
		format.UUID = format.UUID[:len(format.UUID)-uuidEnd] + nextEnd(saved.DataUUID)
	}
	m.Log.Warn("copying the node's data", "to", describe(m, []disk{d}), "uuid", format.UUID)
	if err := r.formatter.makeFilesystem(ctx, d, format, copyLabel); err != nil {
		return v, fmt.Errorf("format %s: %w", d.Name, err)
	}
	v = volume{Device: d.Device, signature: signature{fsType: "ext4", label: copyLabel, uuid: format.UUID}}
	if err := r.mountAt(ctx, v, dataFilesystems[v.fsType].use, copyDir); err != nil {
		return v, err
	}
	return v, livefs.CopyTree(ctx, m.Run, m.path(from), m.path(copyDir))
}

func (r replacer) mountAt(ctx context.Context, v volume, options, dir string) error {
	if err := atomicfile.MkdirAll(r.host.path(dir), 0o700); err != nil {
		return err
	}
	return r.host.mount(ctx, v.fsType, options, r.host.path(v.Path()), dir)
}

// source returns a directory that has the node's data, and that nothing writes to any more.
func (r replacer) source(ctx context.Context, sys *blockdev.System, saved BootRecord) (string, error) {
	m := r.host
	if saved.OnRoot {
		for _, dir := range slices.Concat(bindTargets(), boundDirs(sys), []string{paths.DataMount}) {
			if user := r.mover.userOf(dir); user != "" {
				return "", fmt.Errorf("%s has %s open; end it", user, dir)
			}
		}
	}
	if err := cmp.Or(unmountContainers(ctx, m, sys), releaseBinds(ctx, m, sys)); err != nil {
		return "", err
	}
	// A mounted filesystem is read as it is: its cache may have what the disk has failed to store.
	for tries := 0; r.guard.checkData(sys, saved) == nil; tries++ {
		if saved.OnRoot || holding(sys, paths.DataMount).ReadOnly() {
			return paths.DataMount, nil
		}
		if _, err := atomicfile.Write(m.path(frozenFlag), nil, 0o600); err != nil {
			return "", err
		}
		// The kernel refuses this while any file is open for writing.
		err := m.run(ctx, "mount", "-o", "remount,ro", m.path(paths.DataMount))
		if err == nil {
			return paths.DataMount, nil
		}
		if exitStatus(err) < 0 || tries == 10 {
			return "", fmt.Errorf("a program still writes to it; `fuser -vm %s` shows which: %w", paths.DataMount, err)
		}
		time.Sleep(time.Second)
		if sys, err = blockdev.Read(m.Root); err != nil {
			return "", err
		}
	}
	return peekDir, r.mountOld(ctx, saved)
}

// mountOld is for a disk that is damaged or write-protected, or whose filesystem has stopped. It lets the filesystem's
// journal be replayed, without which the latest writes would be missing from the copy.
func (r replacer) mountOld(ctx context.Context, saved BootRecord) error {
	if err := r.host.unmount(ctx, paths.DataMount); err != nil {
		return err
	}
	sys, err := blockdev.Read(r.host.Root)
	if err != nil {
		return err
	}
	disks, err := r.formatter.prober.survey(ctx, sys)
	if err != nil {
		return err
	}
	old, err := only(find(sys, disks, "UUID="+saved.DataUUID), "this node's UUID", missing(saved))
	if err != nil {
		return err
	}
	options := dataFilesystems[old.fsType]
	err = r.mountAt(ctx, *old, "ro,"+options.use, peekDir)
	// Linux refuses to finish a read-only recovery of an ext4 that has failed while a deleted file was open.
	if err != nil && old.fsType == "ext4" &&
		r.host.run(ctx, "e2fsck", "-p", "-E", "journal_only", r.host.path(old.Path())) == nil {
		err = r.mountAt(ctx, *old, "ro,"+options.peek, peekDir)
	}
	if err != nil {
		return fmt.Errorf("%s cannot be mounted; reboot and try again, or else clone it with ddrescue, "+
			"and plug the clone in instead: %w", old.Name, err)
	}
	_, err = r.host.readMarker(markerUnder(peekDir), old.Path())
	return err
}

// cleanUp takes down what a copy or a look has mounted, also in an earlier process.
func (r replacer) cleanUp(ctx context.Context) error {
	m := r.host
	if err := errors.Join(m.unmount(ctx, copyDir), m.unmount(ctx, peekDir)); err != nil || m.absent(frozenFlag) {
		return err
	}
	sys, err := blockdev.Read(m.Root)
	if err != nil {
		return err
	}
	if _, mounted := sys.MountedAt(paths.DataMount); mounted {
		if err := m.run(ctx, "mount", "-o", "remount,rw", m.path(paths.DataMount)); err != nil {
			m.Log.Warn("the data disk stays read-only", "error", err)
			return nil
		}
	}
	return os.Remove(m.path(frozenFlag))
}

func (r replacer) switchTo(ctx context.Context, v volume) (moved protocol.Moved, _ error) {
	m := r.host
	saved, err := m.readRecord()
	if err != nil {
		return moved, err
	}
	if err := m.rememberData(v.uuid); err != nil {
		return moved, err
	}
	m.Log.Warn("the node's data has moved", "to", v.Path(), "uuid", v.uuid)
	sys, err := blockdev.Read(m.Root)
	if err != nil {
		return moved, err
	}
	disks, err := r.formatter.prober.survey(ctx, sys)
	if err != nil {
		return moved, err
	}
	err = m.finishMove(ctx, disks, &v)
	if err == nil {
		disks, err = r.formatter.prober.survey(ctx, sys)
	}
	moved.Device = v.Path()
	if saved.OnRoot {
		moved.Aside = rootAside(v.uuid)
	} else {
		// The mark is read back, and a disk that no longer answers has none.
		moved.Unmarked = !slices.ContainsFunc(find(sys, disks, "UUID="+saved.DataUUID), isMoved)
	}
	return moved, err
}
