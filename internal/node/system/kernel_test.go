//go:build linux

package system

import (
	"context"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

type mountedBoot struct{ host.Storage }

func (mountedBoot) MountBoot(context.Context, string) error { return nil }

// withoutMemoryCgroup is a machine that has lost its flags. boot starts the program, and returns its first pass.
func withoutMemoryCgroup(t *testing.T) (m *nodetest.Machine, boot func(id string) Kernel) {
	m = nodetest.New(t)
	m.Put("/sys/fs/cgroup/cgroup.controllers", "cpu cpuset")
	return m, func(id string) Kernel {
		m.Put("/proc/sys/kernel/random/boot_id", id)
		s := m.State()
		s.Manifest.Boot.KernelArgs = []string{"cgroup_enable=memory"}
		s.Manifest.Boot.CmdlineFiles = []string{"/boot/cmdline.txt"}
		return Kernel{Host: m.Host, Loop: loop.New(m.Host), State: s, Machine: &Machine{disks: mountedBoot{}}}
	}
}

func wantReboots(t *testing.T, m *nodetest.Machine, k Kernel, want int) {
	t.Helper()
	err := k.RepairCgroups(t.Context())
	time.Sleep(time.Hour)
	if got := m.Units.Calls(); len(got) != want || !reason.Is(err, reason.CgroupsMissing) {
		t.Errorf("it gave %v after %q, want %d reboots", err, got, want)
	}
}

func TestRebootForCgroupsIsAskedForOnlyInOneBoot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, boot := withoutMemoryCgroup(t)
		m.Put("/boot/cmdline.txt", "root=/dev/sda2\n")
		wantReboots(t, m, boot("first"), 1)
		wantReboots(t, m, boot("first"), 2) // the program has died before systemd heard it
		wantReboots(t, m, boot("second"), 2)
	})
}

func TestRebootIsNotSpentWhileTheFlagsCannotBePutBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, boot := withoutMemoryCgroup(t)
		m.Put("/boot/cmdline.txt/in the way", "")
		k := boot("first")
		wantReboots(t, m, k, 0)
		if err := os.RemoveAll(m.Path("/boot/cmdline.txt")); err != nil {
			t.Fatal(err)
		}
		m.Put("/boot/cmdline.txt", "root=/dev/sda2\n")
		wantReboots(t, m, k, 1)
	})
}
