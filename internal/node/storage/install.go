//go:build linux

package storage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/clone"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// vacated holds a verified copy of the data disk, on root, until it takes the disk's place.
const vacated = paths.BootDiskDir + "/vacated"

// Targets is Disks, with the reasons for which Install would refuse each.
func (m *Manager) Targets(ctx context.Context) ([]protocol.Disk, error) {
	return m.list(ctx, m.installRefusal)
}

func holdsData(saved BootRecord, d disk) bool {
	isData := func(v volume) bool { return v.uuid == saved.DataUUID }
	return saved.DataUUID != "" && slices.ContainsFunc(d.volumes(), isData)
}

func (m *Manager) installRefusal(ctx context.Context, sys *blockdev.System, saved BootRecord, _ []disk, d disk) string {
	root := sys.Follow("/")
	switch {
	case m.host.inPlace:
		return "this machine's system is its owner's, and was not flashed"
	case len(root) != 1 || len(root[0].Via) > 0:
		return "the running system is not on a plain partition"
	case root[0].Medium == blockdev.Fixed && !strings.Contains(sys.Link("by-path", rootDevice(sys)), "-usb"):
		return "the running system is on an internal disk already"
	case isOn(sys.FollowDevice(d.Device), blockdev.SD, blockdev.Removable) && !holdsData(saved, d):
		return "it is an SD card or a stick itself"
	}
	var st syscall.Statfs_t
	if err := m.host.statfs(m.host.path("/"), &st); err != nil {
		return err.Error()
	}
	need := int64(st.Blocks-st.Bfree) * int64(st.Bsize) //nolint:unconvert // Bsize has 32 bits on arm
	if !holdsData(saved, d) {
		if why := m.guard.refusalOf(sys, d); why != "" {
			return why
		}
	} else {
		if len(d.parts) > 1 || m.guard.checkData(sys, saved) != nil || sys.Holding(paths.DataMount).Root != "/" {
			return "it holds this node's data, and is not mounted whole or has other partitions"
		}
		data, err := livefs.Size(ctx, m.host.path(paths.DataMount))
		if err == nil {
			stale, _ := livefs.Size(ctx, m.host.path(vacated)) // what an interrupted try has left is deleted first
			need -= stale
			err = livefs.CheckRoom(m.host.path(paths.BootDiskDir), data-stale)
		}
		if err != nil {
			return "it holds this node's data, which must wait on the stick meanwhile: " + err.Error()
		}
		need += data
	}
	const bootAndSpare = 1 << 30
	if d.size < need+bootAndSpare {
		return fmt.Sprintf("it is too small: the system needs %d MiB", (need+bootAndSpare)>>20)
	}
	return ""
}

func rootDevice(sys *blockdev.System) (root blockdev.Device) {
	if devices, _ := sys.DevicesOf(holding(sys, "/")); len(devices) > 0 {
		root = devices[0]
	}
	return root
}

// Install erases a disk, copies the running system onto it, and has the stick hand over to it from then on. If that
// disk is the data disk, the data moves to the stick first, and so comes along. quiesce stops all that writes data.
// Until the very last step the stick boots as before, with all of the node on it or on its data disk.
func (m *Manager) Install(
	ctx context.Context, name, fingerprint string, boot manifest.Boot, quiesce func() error,
) error {
	if err := m.busy.Acquire(ctx, 1); err != nil {
		return err
	}
	defer m.busy.Release(1)
	d, err := m.shown(ctx, "install on", name, fingerprint, m.installRefusal)
	if err != nil {
		return err
	}
	if err := m.MountBoot(ctx, boot.Dir); err != nil {
		return err
	}
	sys, saved, err := m.host.look()
	if err != nil {
		return err
	}
	job, err := clone.Plan(ctx, clone.Host{Root: m.host.Root, Run: m.host.Run}, sys, d.Device, boot)
	if err != nil {
		return fmt.Errorf("install on %s: %w", name, err)
	}
	if err := quiesce(); err != nil {
		return err
	}
	// A copy of the data is compared, so journald must not write to it either.
	if holdsData(saved, d) || saved.OnRoot {
		if err := releaseJournal(ctx, m.host, sys); err != nil {
			return err
		}
	}
	if holdsData(saved, d) {
		if err := m.vacate(ctx, sys); err != nil {
			return fmt.Errorf("move the node's data off %s: %w", name, err)
		}
	}
	if err := m.awaitUnused(ctx, d); err != nil {
		return err
	}
	m.host.Log.Warn("copying the system", "to", describe(m.host, []disk{d}))
	return job.Run(ctx)
}

// vacate makes root the data disk, with a verified copy of the old one.
func (m *Manager) vacate(ctx context.Context, sys *blockdev.System) error {
	if err := os.RemoveAll(m.host.path(vacated)); err != nil {
		return err
	}
	if err := livefs.CopyTree(ctx, m.host.Run, m.host.path(paths.DataMount), m.host.path(vacated)); err != nil {
		return errors.Join(err, os.RemoveAll(m.host.path(vacated)))
	}
	if err := m.host.writeMarker(vacated, ""); err != nil {
		return err
	}
	if err := unmountContainers(ctx, m.host, sys); err != nil {
		return err
	}
	if err := release(ctx, m.host); err != nil {
		return err
	}
	if err := m.host.rememberData(""); err != nil {
		return err
	}
	return finishVacating(ctx, m.host)
}

// finishVacating is called only once the boot disk says that root is the data disk.
func finishVacating(ctx context.Context, m *machine) error {
	if saved, err := m.readRecord(); err != nil || !saved.OnRoot || m.absent(vacated) {
		return err
	}
	m.setImmutable(ctx, paths.DataMount, false)
	if err := os.Remove(m.path(paths.DataMount)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return atomicfile.Rename(m.path(vacated), m.path(paths.DataMount))
}

// awaitUnused waits for the kernel to let go of a disk, which after a lazy unmount takes a moment.
func (m *Manager) awaitUnused(ctx context.Context, d disk) error {
	for tries := 0; ; tries++ {
		f, err := m.host.openExclusive(d, os.O_RDONLY)
		switch {
		case errors.Is(err, errSwapped):
			return fmt.Errorf("install on %s: %w", d.Name, err)
		case err == nil:
			return f.Close()
		case tries == 60 || ctx.Err() != nil:
			return fmt.Errorf("%s is still in use; reboot the machine, and install again: %w", d.Name, err)
		}
		time.Sleep(time.Second)
	}
}
