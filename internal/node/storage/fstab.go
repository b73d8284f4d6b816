//go:build linux

package storage

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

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
func (m *Manager) wantedBySystem(sys *blockdev.System, d disk) string {
	mounts, err := systemMounts(m.host.Root)
	if err != nil {
		return "fstab may name it: " + err.Error()
	}
	for _, s := range mounts {
		_, mounted := sys.MountedAt(s.point)
		if !mounted && slices.ContainsFunc(d.volumes(), func(v volume) bool { return v.matches(sys, s.device) }) {
			return s.file + " names it for " + s.point
		}
	}
	return ""
}
