//go:build linux

package firstboot

import (
	"context"
	"errors"
	"os"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

type mountedBoot struct{ host.Storage }

func (mountedBoot) MountBoot(context.Context, string) error { return nil }

// withoutMemoryCgroup is a node that has lost its flags, and whose service manager takes the third reboot that is asked for.
func withoutMemoryCgroup(t *testing.T) (n *node, put func(name, text string), reboots chan struct{}) {
	n, reboots = testNode(t, new(time.Now())), make(chan struct{}, 100)
	n.Services, n.disks, n.done = stubborn{asked: reboots}, mountedBoot{}, map[string]bool{}
	n.manifest.Boot.KernelArgs, n.manifest.Boot.CmdlineFiles = []string{"cgroup_enable=memory"}, []string{"/boot/cmdline.txt"}
	put = func(name, text string) {
		if _, err := atomicfile.Write(n.path(name), []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	put("/proc/sys/kernel/random/boot_id", "first")
	put("/sys/fs/cgroup/cgroup.controllers", "cpu cpuset")
	return n, put, reboots
}

func TestRebootForCgroupsIsAskedForUntilTakenAndOnlyInOneBoot(t *testing.T) {
	n, put, reboots := withoutMemoryCgroup(t)
	put("/boot/cmdline.txt", "root=/dev/sda2\n")
	for range 3 {
		_ = n.checkCgroups(t.Context())
	}
	if len(reboots) != 3 || n.ending != rebooting {
		t.Errorf("it asked %d times, want 3", len(reboots))
	}
	put("/proc/sys/kernel/random/boot_id", "second")
	if err := n.checkCgroups(t.Context()); len(reboots) != 3 || !reason.Is(err, reason.CgroupsMissing) {
		t.Errorf("the next boot asked %d times, and gave: %v", len(reboots)-3, err)
	}
}

func TestRebootIsNotSpentWhileTheFlagsCannotBePutBack(t *testing.T) {
	n, put, reboots := withoutMemoryCgroup(t)
	put("/boot/cmdline.txt/in the way", "")
	if err := n.checkCgroups(t.Context()); len(reboots) != 0 || !reason.Is(err, reason.CgroupsMissing) {
		t.Errorf("it asked for %d reboots, and gave: %v", len(reboots), err)
	}
	if err := os.RemoveAll(n.path("/boot/cmdline.txt")); err != nil {
		t.Fatal(err)
	}
	put("/boot/cmdline.txt", "root=/dev/sda2\n")
	if err := n.checkCgroups(t.Context()); len(reboots) != 1 {
		t.Errorf("with the file back it asked for %d reboots, and gave: %v", len(reboots), err)
	}
}

func TestFailedWriteToTheCardIsAWarningUntilItSucceeds(t *testing.T) {
	n := testNode(t, new(time.Now()))
	n.onCard("save a file", errors.New("input/output error"))
	if got := n.hostWarnings(); len(got) != 1 || !reason.Is(got[0], reason.BootDiskUnwritable) {
		t.Errorf("the warnings are %v", got)
	}
	n.onCard("save a file", nil)
	if got := n.hostWarnings(); len(got) != 0 {
		t.Errorf("the warnings are still %v", got)
	}
}
