//go:build linux

package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/units"
)

// flushedFlag is there while journald writes to paths.Journal. It goes back to memory by itself, as on a full disk.
const flushedFlag = "/run/systemd/journal/flushed"

// journal keeps systemd's journal on the data disk.
type journal struct {
	host *machine
	// on is the ID of the mount that keep has last seen to, and retry is when it may do that again.
	on    int
	retry time.Time
	kept  bool
}

// keep needs the data disk in place. A failure leaves the journal in memory, and is no reason to stop the node.
func (j *journal) keep(ctx context.Context, sys *blockdev.System) {
	// A machine that was installed in place has no such unit.
	if j.host.absent(units.JournalFile) {
		return
	}
	mount, mounted := sys.MountedAt(paths.Journal)
	if mount.ID == j.on && (j.kept && mounted && !j.host.absent(flushedFlag) || j.host.Now().Before(j.retry)) {
		return
	}
	err := j.flush(ctx, sys)
	if err != nil {
		j.host.Log.Warn("cannot keep the journal on the data disk", "error", err)
	}
	if now, err := blockdev.Read(j.host.Root); err == nil && !mounted {
		mount = holding(now, paths.Journal)
	}
	j.on, j.retry, j.kept = mount.ID, j.host.Now().Add(10*time.Minute), err == nil
}

func (j *journal) flush(ctx context.Context, sys *blockdev.System) error {
	_, mounted := sys.MountedAt(paths.Journal)
	if mounted && dead(sys, paths.Journal) {
		return releaseJournal(ctx, j.host, sys) // the next pass binds it again
	}
	source := paths.DataMount
	if mounted {
		source = paths.Journal
	}
	if isOn(sys.Follow(source), blockdev.SD, blockdev.Removable) {
		if j.host.absent(flushedFlag) {
			return nil
		}
		return j.host.run(ctx, "journalctl", "--relinquish-var") // `apply` has just brought the unit
	}
	if !mounted {
		if err := j.bind(ctx); err != nil {
			return err
		}
	}
	if err := j.host.StartUnit(ctx, units.Journal); err != nil {
		return err
	}
	return j.host.run(ctx, "journalctl", "--flush")
}

func (j *journal) bind(ctx context.Context) error {
	m := j.host
	id, err := os.ReadFile(m.path("/etc/machine-id"))
	if err != nil {
		return err
	}
	own := filepath.Join(paths.JournalSource, strings.TrimSpace(string(id)))
	// Until `apply` brought the unit, journald may have been writing to the boot disk.
	if !m.absent(flushedFlag) {
		if err := m.run(ctx, "journalctl", "--relinquish-var"); err != nil {
			return err
		}
	}
	if err := cmp.Or(atomicfile.MkdirAll(m.path(own), 0o755), j.noteBoot()); err != nil {
		return err
	}
	// journald reads and bounds only the directory of its machine ID, and each flash of the boot disk makes a new one.
	const machineID = "/????????????????????????????????"
	former, _ := filepath.Glob(m.path(paths.JournalSource) + machineID) // the patterns are valid
	onBootDisk, _ := filepath.Glob(m.path(paths.Journal) + machineID)
	for _, dir := range slices.Concat(former, onBootDisk) {
		if dir == m.path(own) {
			continue
		}
		if err := j.gather(ctx, dir, own); err != nil {
			m.Log.Warn("cannot move an older journal", "from", dir, "error", err)
		}
	}
	// A base that keeps /var/log in memory may have a link here, which leads back to the boot disk.
	if _, err := os.Readlink(m.path(paths.Journal)); err == nil {
		if err := os.Remove(m.path(paths.Journal)); err != nil {
			return err
		}
	}
	return m.bind(ctx, paths.Bind{Source: paths.JournalSource, Target: paths.Journal})
}

// gather moves the files of a journal that nothing writes to into the directory own, and removes dir.
func (j *journal) gather(ctx context.Context, dir, own string) error {
	// A base's own bound is 4 GiB.
	if err := j.host.run(ctx, "journalctl", "--directory="+dir, "--vacuum-size=512M"); err != nil {
		return err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, e := range entries {
		info, err := e.Info()
		if err != nil {
			return err
		}
		from, to := filepath.Join(dir, e.Name()), filepath.Join(own, e.Name())
		// This is how journald names an active file that it has given up, and will delete in its turn.
		if name, ok := strings.CutSuffix(to, ".journal"); ok && !strings.Contains(e.Name(), "@") {
			to = fmt.Sprintf("%s@%016x-%016x.journal~", name, info.ModTime().UnixMicro(), info.Size())
		}
		err = atomicfile.Rename(from, j.host.path(to))
		if errors.Is(err, syscall.EXDEV) {
			err = livefs.Write(j.host.Root, plan.Change{Op: plan.OpWrite, Path: to, Source: from, Mode: info.Mode()})
		}
		if err != nil {
			return err
		}
	}
	return os.RemoveAll(dir)
}

// noteBoot keeps the order of boots, which journalctl takes from their clocks. A Pi has none.
func (j *journal) noteBoot() error {
	const most = 1000
	id, err := os.ReadFile(j.host.path("/proc/sys/kernel/random/boot_id"))
	if err != nil {
		return err
	}
	file := j.host.path(filepath.Join(paths.JournalSource, paths.JournalBoots))
	earlier, _ := os.ReadFile(file) // a new disk has none
	boots := slices.Compact(strings.Fields(string(earlier) + "\n" + string(id)))
	_, err = atomicfile.Write(file, []byte(strings.Join(boots[max(0, len(boots)-most):], "\n")+"\n"), 0o644)
	return err
}

// releaseJournal sends journald back to memory, and takes the data disk from under it even if it does not answer.
func releaseJournal(ctx context.Context, m *machine, sys *blockdev.System) error {
	mount, ok := sys.MountedAt(paths.Journal)
	if !ok || !strings.HasSuffix(mount.Root, strings.TrimPrefix(paths.JournalSource, paths.DataMount)) {
		return nil
	}
	if err := m.StopUnit(ctx, units.Journal); err != nil {
		m.Log.Warn("journald has not let go of the data disk", "error", err)
	}
	return m.unmount(ctx, paths.Journal)
}
