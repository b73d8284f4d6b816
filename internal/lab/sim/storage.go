//go:build linux

package sim

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"syscall"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// disks is the host.Storage of one process.
type disks struct {
	*process
	allowSD bool
}

// bootRecord stands for the cluster ID in card.json.
const bootRecord = paths.BootDiskDir + "/cluster"

func (d disks) Mount(context.Context) (string, error) {
	m := d.m
	if left := m.get().disks.settlesIn - time.Since(d.boot.began); left > 0 && !exists(m.root+bootRecord) {
		m.w.tookEffect("a machine waits for its disk")
		return "", storage.Settling{Left: left}
	}
	m.set(func() {
		if data := m.disks.data; d.ctx.Err() == nil && data != Pulled && data != PulledCached {
			m.disks.mounted = true
			m.showData()
		}
	})
	return "/dev/sda", d.Guard()
}

func (d disks) Guard() error {
	switch s := d.m.get().disks; {
	case s.data == OnSD && !d.allowSD:
		return &reason.Blocked{Code: reason.DataOnSD}
	case !s.mounted || s.stale:
		return &reason.Blocked{Code: reason.DataDiskMissing}
	}
	return nil
}

// Stick has the node's next look at its disk hang for d, and with that its loop.
func (m *Machine) Stick(d time.Duration) {
	m.log("a call into its storage hangs for %v", d)
	m.set(func() { m.stuckUntil = time.Now().Add(d) })
}

func (d disks) Health() error {
	if left := time.Until(d.m.get().stuckUntil); left > 0 {
		d.stuck.Store(true)
		if !sleep(d.ctx, left) {
			return d.ctx.Err()
		}
	}
	if d.m.get().disks.data == ReadOnly {
		return &reason.Blocked{Code: reason.DataDiskReadOnly}
	}
	return nil
}

func (d disks) Release(context.Context) error {
	m := d.m
	m.set(func() {
		if d.ctx.Err() == nil {
			m.disks.mounted, m.disks.stale = false, false
			m.showData()
		}
	})
	return nil
}

func (d disks) BootRecord() (storage.BootRecord, error) {
	id, err := os.ReadFile(d.m.root + bootRecord)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return storage.BootRecord{ClusterID: string(id)}, err
}

func (d disks) RememberCluster(id string) error {
	_, err := atomicfile.Write(d.m.root+bootRecord, []byte(id), 0o644)
	return err
}

// Install takes the time of a copy, and leaves the files where they are.
func (d disks) Install(ctx context.Context, _, _ string, _ manifest.Boot, quiesce func() error) error {
	if err := quiesce(); err != nil {
		return err
	}
	if sleep(ctx, time.Minute) && d.m.get().disks.installFails {
		return syscall.EIO
	}
	return ctx.Err()
}

// FailInstall has the copy of each install fail.
func (m *Machine) FailInstall() { m.set(func() { m.disks.installFails = true }) }

func (disks) Disks(context.Context) ([]protocol.Disk, error)   { return nil, errors.ErrUnsupported }
func (disks) Targets(context.Context) ([]protocol.Disk, error) { return nil, errors.ErrUnsupported }
func (disks) Claim(context.Context, string, string) error      { return errors.ErrUnsupported }
func (disks) MovePaths(context.Context, func() error) error    { return nil }
func (disks) MountBoot(context.Context, string) error          { return nil }
func (disks) SwapOffCard(context.Context) error                { return nil }
func (disks) FindRequired(context.Context) error               { return nil }
func (disks) CheckDir(string) error                            { return nil }
