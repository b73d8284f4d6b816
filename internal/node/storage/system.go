//go:build linux

package storage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/unit"

	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
)

// systemMount is a mount that the system makes by itself. For swap, point is no path.
type systemMount struct{ device, point, file string }

// systemMounts reads fstab, and the mount units that the system's owner has added.
func systemMounts(root string) (mounts []systemMount, _ error) {
	fstab, err := os.ReadFile(filepath.Join(root, "/etc/fstab"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for line := range strings.Lines(string(fstab)) {
		if f := strings.Fields(line); len(f) > 1 && f[0][0] != '#' {
			point := filepath.Clean(blockdev.Unescape(f[1]))
			mounts = append(mounts, systemMount{blockdev.Unescape(f[0]), point, "/etc/fstab"})
		}
	}
	const unitDir = "/etc/systemd/system/"
	entries, _ := os.ReadDir(filepath.Join(root, unitDir)) // a system may have none
	for _, e := range entries {
		name, ok := strings.CutSuffix(e.Name(), ".mount")
		if !ok {
			continue
		}
		text, err := os.ReadFile(filepath.Join(root, unitDir, e.Name()))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for line := range strings.Lines(string(text)) {
			if key, what, _ := strings.Cut(line, "="); strings.TrimSpace(key) == "What" {
				point := unit.UnitNamePathUnescape(name)
				mounts = append(mounts, systemMount{strings.TrimSpace(what), point, unitDir + e.Name()})
			}
		}
	}
	return mounts, nil
}

// MountsAtBoot reports whether the system at root has a line in fstab, or a unit, for a mount point.
func MountsAtBoot(root, point string) (bool, error) {
	mounts, err := systemMounts(root)
	return point == "/" || slices.ContainsFunc(mounts, func(s systemMount) bool { return s.point == point }), err
}

// wantedBySystem says how the system names d for a mount that is not in place, or returns "".
func (p *prober) wantedBySystem(sys *blockdev.System, d disk) string {
	mounts, err := systemMounts(p.host.Root)
	if err != nil {
		return "fstab may name it: " + err.Error()
	}
	for _, s := range mounts {
		if _, mounted := sys.MountedAt(s.point); !mounted && d.has(sys, s.device) {
			return s.file + " names it for " + s.point
		}
	}
	return ""
}

// MountBoot has the boot partition mounted at dir, if the system means it to be. With nofail in fstab, systemd goes on
// without a partition that udev is slow to report, and whatever is then written to dir lands on root.
func (m *Manager) MountBoot(ctx context.Context, dir string) error {
	if dir == "" {
		return nil
	}
	if atBoot, err := MountsAtBoot(m.host.Root, dir); !atBoot {
		return err
	}
	sys, err := blockdev.Read(m.host.Root)
	if err != nil {
		return err
	}
	if _, mounted := sys.MountedAt(dir); mounted {
		return nil
	}
	// The steps that follow need the partition, so this outlasts systemd's own 90 s for the device, and then fsck.
	if err := m.host.startMountUnit(ctx, dir, 2*time.Minute); err != nil {
		return fmt.Errorf("the boot partition is not mounted at %s; run `sudo mount %[1]s` on the node to see why", dir)
	}
	return nil
}

// SwapOffCard turns off every swap area that is on an SD card, even with
// storage.allow-sd. Swap in zram or on a disk stays on.
func (m *Manager) SwapOffCard(ctx context.Context) error {
	sys, err := blockdev.Read(m.host.Root)
	if err != nil {
		return err
	}
	swaps, err := sys.Swaps()
	if err != nil {
		return err
	}
	var errs []error
	for _, swap := range swaps {
		if !isOn(swap.Leaves, blockdev.SD) {
			continue
		}
		m.host.Log.Info("turning off swap on the SD card", "path", swap.Path)
		if err := m.host.run(ctx, "swapoff", m.host.path(swap.Path)); err != nil {
			errs = append(errs, fmt.Errorf("turn off swap on %s: %w", swap.Path, err))
		}
	}
	return errors.Join(errs...)
}
