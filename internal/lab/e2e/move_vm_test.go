//go:build linux && e2e && vm

package e2e

import (
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestUpkeepExplainsACrashAndMovesADisk(t *testing.T) {
	onOneCore(t)
	// The base has /var/log/journal, as Debian does, and this is what Raspberry Pi OS has.
	s := newVMScene(t, `files: [{path: /usr/lib/systemd/journald.conf.d/40-rpi-volatile-storage.conf,
  content: "[Journal]\nStorage=volatile\n"}]`)
	old := s.Lab.Disk(lab.DiskConfig{Size: 4 * lab.GiB})
	vm := s.Boot(lab.VMConfig{Name: "agent", Image: s.Build("x86", config.RoleAgent), Disks: []*lab.Disk{old}})
	s.Server()
	me := newLaptop(t, s)
	name := s.AwaitJoined(vm.Addr).Name
	node := nodeUID(s, name)
	logs := func(args ...string) string {
		out, err := s.CLI(append([]string{"logs", name, "--peer", vm.Addr.String()}, args...)...)
		if err != nil {
			return err.Error()
		}
		return out
	}
	const volume = "/var/lib/rancher/volume"
	const grows = "cd " + volume + `; before=$(cksum log); sleep 3; test "$before" != "$(cksum log)"`
	// The deleted file is what keeps Linux from mounting the filesystem once that has failed.
	s.Deploy("writer", name, volume,
		"trap exit TERM; exec 3>>/host/log 4>/host/deleted; rm /host/deleted; while :; do date >&3; sleep 2; done")
	sum := s.Run(vm, "cd "+volume+"; head -c 48M /dev/urandom >data; sync; cksum data")

	s.Say("the disk is pulled from under journald")
	vm.Pull(old)
	s.AwaitBlocked(vm.Addr, reason.DataDiskMissing)
	s.AwaitRun(vm, "journald has let go", "! findmnt /var/log/journal && "+
		"! ls -l /proc/$(pidof systemd-journald)/fd | grep '[.]journal' | grep -v /run/log/", "")
	s.Run(vm, "journalctl --flush; echo lab: without a disk >/dev/kmsg")
	wantContains(t, "an earlier boot without the disk", logs("--boot", "-1"), "in memory")
	vm.Plug(old)
	s.AwaitRun(vm, "the journal is on the disk again", "ls /run/systemd/journal; findmnt /var/log/journal", "flushed")

	s.Say("the kernel panics")
	mark := vm.Mark()
	s.Run(vm, "systemd-run sh -c 'echo lab: last words >/dev/kmsg; sleep 8; echo 1 >/proc/sys/kernel/panic; "+
		"echo c >/proc/sysrq-trigger'")
	s.Must(vm.WaitBoot(2, s.Timeout))
	wantContains(t, "the console", vm.Console(mark), "Kernel panic")
	s.AwaitJoined(vm.Addr)
	before := logs("--kernel", "--boot", "-1")
	wantInOrder(t, "the boot before", before, "Linux version", "lab: without a disk", "lab: last words")
	if now := logs("-k", "-b", "0"); strings.Contains(now, "lab: ") || !strings.Contains(now, "Linux version") {
		t.Errorf("this boot's kernel has logged:\n%s", now)
	}
	wantContains(t, "a boot too far back", logs("--boot", "-5"), "read the journal of")
	if got := logs("--unit", "ssh", "--since", "1h"); !strings.Contains(got, "sshd") || strings.Contains(got, "k3s") {
		t.Errorf("sshd has logged:\n%s", got)
	}
	if got := logs("--kernel", "--since", "1d", "-n", "2"); len(strings.Split(got, "\n")) != 2 {
		t.Errorf("the last two lines of a day are:\n%s", got)
	}
	if got := logs("--since", "2099-01-01"); got != "" {
		t.Errorf("the future has:\n%s", got)
	}

	s.Say("the power fails halfway through a move")
	fresh := s.Lab.Disk(lab.DiskConfig{Size: 2 * lab.GiB, BytesPerSecond: 12 << 20})
	vm.Plug(fresh)
	device := "realpath -e /dev/disk/by-id/usb-*" + fresh.Serial + "*"
	s.AwaitRun(vm, "the new disk is there", device, "/dev/sd")
	s.AwaitRun(vm, "the pod writes", grows, "")
	first := s.Lab.Start("move", me.command("claim", name, s.Run(vm, device), "--move", "--yes"))
	hurry(s, "half of the volume's size is on the new disk", func() bool {
		if strings.Contains(first.Log(), "error:") {
			s.Must(errors.New(first.Log()))
		}
		var file syscall.Stat_t
		return syscall.Stat(fresh.Path, &file) == nil && file.Blocks*512 > 32<<20
	})
	vm.PowerCut()
	wantContains(t, "the new disk", runTool(t, "blkid", "-p", fresh.Path), "prole-copy")
	vm.PowerOn()
	const dataDisk = "lsblk -dno serial $(findmnt -nvo source /var/lib/rancher); cd " + volume + "; cksum data"
	s.AwaitJoined(vm.Addr)
	wantContains(t, "the data after the cut", s.Run(vm, dataDisk), old.Serial, sum)
	me.await(first, "if not, run this again")

	s.Say("the old disk's filesystem fails, and the move is run again")
	s.Run(vm, "echo since >"+volume+"/later; sync; "+
		"echo lab >/sys/fs/ext4/$(basename $(findmnt -nvo source /var/lib/rancher))/trigger_fs_error")
	s.AwaitBlocked(vm.Addr, reason.DataDiskReadOnly)
	wantContains(t, "the move", me.run(0, "claim", name, s.Run(vm, device), "--move", "--yes"), "is now the data disk")
	s.AwaitJoined(vm.Addr)
	s.AwaitReady(name)
	wantContains(t, "the data after the move", s.Run(vm, dataDisk+"; cat later"), fresh.Serial, sum, "since")
	s.AwaitRun(vm, "the pod writes again", grows, "")
	if nodeUID(s, name) != node {
		t.Error("it is another node")
	}
	wantContains(t, "the journal after the move", logs("--kernel", "--boot", "-2"), "lab: last words")
	if onCard := s.Run(vm, strings.Replace(cardFiles, "find ", "find var/log/journal ", 1)); onCard != "" {
		t.Errorf("the card has:\n%s", onCard)
	}
	wantHealthySystem(t, s, vm)

	s.Say("a shutdown leaves the disk clean, with its journal to the end")
	mark = vm.Mark()
	s.Run(vm, "systemd-run --on-active=1 --timer-property=AccuracySec=1 systemctl poweroff")
	s.Must(vm.WaitOff(s.Timeout))
	if console := vm.Console(mark); strings.Contains(console, "Failed unmounting") {
		t.Errorf("the console has:\n%s", console)
	}
	runTool(t, "e2fsck", "-fn", fresh.Path)
	if head := runTool(t, "debugfs", "-R", "stats -h", fresh.Path); strings.Contains(head, "needs_recovery") {
		t.Errorf("the new disk was not unmounted:\n%s", head)
	}
	dir := s.Lab.Dir()
	runTool(t, "debugfs", "-R", "rdump /prole/journal "+dir, fresh.Path)
	wantContains(t, "the kept journal", runTool(t, "sh", "-c", "cat "+dir+"/journal/*/system.journal | "+
		"grep -ao 'MESSAGE=Stopped prole-drain' || true"), "prole-drain")
	wantContains(t, "the old disk", runTool(t, "blkid", "-p", old.Path)+
		runTool(t, "debugfs", "-R", "cat /prole/rancher/volume/later", old.Path), `LABEL="moved-`, "since")
}
