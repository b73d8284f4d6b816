//go:build linux

package storage

import (
	"context"
	"errors"
	"slices"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// Adopted is the storage of a machine that ran k3s before. Its data stays where it
// is, with no data disk and no binds; only the required mounts are made.
type Adopted struct {
	*Manager
	// DataDir is k3s's.
	DataDir string
}

// Dirs lists where the machine keeps cluster data. It uses nothing of the host but Root.
func (a Adopted) Dirs() ([]string, error) {
	named, err := a.guard.configured(func(dir string) string { return dir })
	volumes := slices.DeleteFunc(slices.Clone(paths.VolumeDirs), a.host.absent)
	return slices.Concat([]string{a.DataDir, "/var/lib/kubelet"}, named, volumes), err
}

func (a Adopted) Mount(ctx context.Context) (device string, _ error) {
	if err := a.busy.Acquire(ctx, 1); err != nil {
		return "", err
	}
	defer a.busy.Release(1)
	err := errors.Join(atomicfile.MkdirAll(a.host.path(paths.NodeDir), 0o700), a.mounter.mountAllRequired(ctx))
	if err != nil {
		return "", err
	}
	sys, err := blockdev.Read(a.host.Root)
	if err != nil {
		return "", err
	}
	return deviceName(sys, holding(sys, a.DataDir)), nil
}

// Guard reports why k3s may not run, or nil.
func (a Adopted) Guard() error {
	sys, err := blockdev.Read(a.host.Root)
	if err != nil {
		return err
	}
	dirs, err := a.Dirs()
	if err != nil {
		return err
	}
	for _, dir := range dirs {
		if err := a.guard.checkPath(sys, dir); err != nil {
			return err
		}
	}
	return a.guard.checkRequired(sys)
}

// Health reports a disk that is read-only or full.
func (a Adopted) Health() error {
	sys, err := blockdev.Read(a.host.Root)
	if err != nil {
		return err
	}
	return a.guard.checkRoom(sys, a.DataDir)
}

// MovePaths has no data disk to move anything to.
func (Adopted) MovePaths(context.Context, func() error) error { return nil }

// Release has nothing to take down.
func (Adopted) Release(context.Context) error { return nil }

// Claim is refused.
func (Adopted) Claim(context.Context, string, string) error {
	return errors.New("an adopted machine has no data disk of ours; " +
		"mount a disk yourself, and run `prole-firstboot move-data DIR` on it")
}

// Replacements is refused.
func (a Adopted) Replacements(ctx context.Context) ([]protocol.Disk, error) {
	return nil, a.Claim(ctx, "", "")
}

// Replace is refused.
func (a Adopted) Replace(ctx context.Context, _, _ string, _ func() error) (protocol.Moved, error) {
	return protocol.Moved{}, a.Claim(ctx, "", "")
}
