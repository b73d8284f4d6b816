//go:build linux

package storage

import (
	"context"
	"strings"
	"testing"
	"time"
)

func TestBootPartitionThatSystemdGaveUpOn(t *testing.T) {
	t.Parallel()
	const dir, job = "/boot/firmware", "start boot-firmware.mount"
	n := runningPi(t)
	for _, none := range []string{"", dir} {
		check(t, n.mgr.MountBoot(t.Context(), none))
		if n.ran(job) != 0 {
			t.Fatalf("with no line in fstab it ran %q", n.Commands)
		}
	}

	n.Write("/etc/fstab", "UUID=EDBC-D30F "+dir+" vfat defaults,nofail 0 2\n")
	if err := n.mgr.MountBoot(t.Context(), dir); err == nil || !strings.Contains(err.Error(), "not mounted at "+dir) {
		t.Errorf("with a partition that does not mount: %v", err)
	}

	n.Around = func(string, func() error) error {
		n.Mount(dir, "179:1", "/", "vfat /dev/mmcblk0p1 rw")
		return nil
	}
	for range 2 {
		check(t, n.mgr.MountBoot(t.Context(), dir))
		if n.ran(job) != 2 {
			t.Errorf("want systemd asked until it is mounted, and no more: %q", n.Commands)
		}
	}
}

func TestBootPartitionGetsAsLongAsSystemdGivesIt(t *testing.T) {
	t.Parallel()
	n := runningPi(t)
	n.Write("/etc/fstab", "UUID=EDBC-D30F /boot/firmware vfat defaults,nofail 0 2\n")
	var given time.Duration
	n.mgr.host.StartUnit = func(ctx context.Context, _ string) error {
		deadline, _ := ctx.Deadline()
		given = time.Until(deadline)
		return nil
	}
	check(t, n.mgr.MountBoot(t.Context(), "/boot/firmware"))
	if given <= 90*time.Second {
		t.Errorf("a slow card gets %s", given)
	}
}
