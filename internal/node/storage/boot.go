//go:build linux

package storage

import (
	"context"
	"fmt"

	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
)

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
	if _, mounted := sys.MountedAt(dir); mounted || m.startMountUnit(ctx, dir) == nil {
		return nil
	}
	return fmt.Errorf("the boot partition is not mounted at %s; run `sudo mount %[1]s` on the node to see why", dir)
}
