//go:build linux && e2e && vm

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestDay2BootedMachineUndoesWhatBreaksIt(t *testing.T) {
	onOneCore(t)
	s := newVMScene(t, "")
	vm := s.Boot(lab.VMConfig{
		Name: "agent", Image: s.Build("x86", config.RoleAgent), CardBus: lab.Virtio, NoTools: true, MemoryMiB: 1024,
	})
	startServer(s)
	name := s.AwaitJoined(vm.Addr).Name
	if out := output(s, "apply", name, "--dry-run"); out != name+":\n  nothing to change" {
		t.Errorf("a booted image differs from its own config:\n%s", out)
	}
	const sums = "sha256sum /usr/local/bin/prole-firstboot /etc/prole/node.yaml /boot/grub/grub.cfg; " +
		"ls /boot/grub /var/lib/connman/*.config /var/lib/prole; true"
	var before string
	wantUndone := func(why string, args ...string) {
		t.Helper()
		wantRefusal(t, s, "it has undone the change, as "+why, append([]string{"apply", name, "--yes"}, args...)...)
		s.AwaitStatus(vm.Addr, "has undone it", func(m protocol.Status) bool {
			return m.State == protocol.StateJoined && warns(m, reason.ChangeUndone)
		})
		if after := s.Run(vm, sums); after != before {
			t.Errorf("the machine had:\n%s\nand has:\n%s", before, after)
		}
	}

	s.Say("a key, a kernel argument and another node binary")
	const settings = "kernel-args: [prole.test=1]\n"
	s.Configure(settings)
	addSecondKey(t, s)
	s.NodeBinary = filepath.Join(s.Lab.Dir(), "newer")
	s.Must(os.WriteFile(s.NodeBinary, []byte(readFile(t, s.Binary("./cmd/prole-firstboot", "amd64"))+"newer"), 0o755))
	out := output(s, "apply", name, "--yes")
	wantContains(t, "the difference", out, "drains and reboots", "change "+paths.NodeBinary)
	if strings.Contains(out, "cannot undo") {
		t.Errorf("GRUB could have tried it once:\n%s", out)
	}
	wantContains(t, "the machine", s.Run(vm, "cat /proc/cmdline "+keysFile+"; tail -c5 "+paths.NodeBinary),
		"prole.test=1", secondKey, "newer")
	grub := s.Run(vm, "cat /boot/grub/grub.cfg; ls /boot/grub")
	if !strings.Contains(grub, "prole.test=1") || strings.Contains(grub, "prole-try") {
		t.Errorf("the argument has not been made to last:\n%s", grub)
	}
	before = s.Run(vm, sums)
	good := s.NodeBinary

	s.Say("an address of another network")
	s.Configure(settings + fmt.Sprintf("nodes: [{match: %q, address: 203.0.113.9/24}]", vm.MAC))
	wantUndone("the node was not healthy and in reach", "--timeout", "1m")
	wantContains(t, "its journal", s.Run(vm, "journalctl -o cat -u prole-firstboot"), "203.0.113.9")

	s.Say("a node binary that does not start")
	s.Configure(settings)
	s.NodeBinary = labtest.Tool(t, "false")
	wantUndone("the node was not healthy and in reach", "--timeout", "1m")

	s.Say("a kernel argument with which it panics")
	s.NodeBinary = good
	s.Configure("kernel-args: [prole.test=1, rdinit=/bin/false]")
	mark := vm.Mark()
	wantUndone("the machine did not stay up with the new kernel arguments")
	wantContains(t, "the console", vm.Console(mark), "Kernel panic")
	wantHealthySystem(t, s, vm)
}

func TestDay2AdoptsABootedMachine(t *testing.T) {
	onOneCore(t)
	s := newVMScene(t, "")
	const unit = "/etc/systemd/system/k3s.service"
	image := s.Unmanaged("oldbox",
		plan.Change{Op: plan.OpWrite, Path: paths.K3sBinary, Source: s.Binary(scenario.StandIn, "amd64"), Mode: 0o755},
		plan.Symlink("/usr/local/bin/kubectl", "k3s", ""),
		plan.Write(unit, []byte(installerUnit("k3s.service", "server", "--write-kubeconfig-mode", "644",
			"--node-label", "from=installer")), ""),
		plan.WriteSecret(unit+".env", []byte("K3S_TOKEN='hunter2'\n"), ""),
		plan.Symlink("/etc/systemd/system/multi-user.target.wants/k3s.service", unit, ""))
	vm := s.Boot(lab.VMConfig{
		Name: "oldbox", Image: image, CardBus: lab.Virtio,
		Disks: []*lab.Disk{s.Lab.Disk(lab.DiskConfig{Size: 2 * lab.GiB, Serial: "spare"})},
	})
	s.AwaitRun(vm, "k3s is up", "systemctl is-active k3s", "active")
	s.UseVM(vm)
	s.AwaitReady("oldbox")
	s.Deploy("web", "oldbox", "/var/lib/rancher/k3s/storage/pvc",
		"echo started >>/host/log; trap exit TERM; while :; do sleep 5; done")
	const (
		spare = "/dev/disk/by-id/*spare*"
		own   = "set -e; hostname; ip -4 -br address show to 192.0.2.0/24; " +
			"sha256sum /etc/passwd /etc/shadow /etc/group /etc/machine-id /etc/hostname /etc/hosts " +
			"/etc/ssh/ssh_host* " +
			"/var/lib/rancher/k3s/server/token /var/lib/rancher/k3s/storage/pvc/log; head -c 2M " + spare +
			" | sha256sum; ls " + spare
	)
	uid, before := nodeUID(s, "oldbox"), s.Run(vm, own)

	s.Must(vm.Put("/var/tmp/bundle.tar.gz", []byte(readFile(t, makeBundle(s))), 0o600))
	wantContains(t, "the dry run", s.Run(vm, "cd /var/tmp && tar xzf bundle.tar.gz prole-firstboot && "+
		"./prole-firstboot install bundle.tar.gz --dry-run && test ! -e /etc/prole"),
		"the k3s server oldbox", "change "+unit)
	s.Say("%s", s.Run(vm, "cd /var/tmp && ./prole-firstboot install bundle.tar.gz"))
	adopted := s.AwaitJoined(vm.Addr)
	card := s.Native("card", config.RoleAuto)
	card.Start()
	if m := s.AwaitJoined(card.Addr); m.ClusterID != adopted.ClusterID || m.Role != config.RoleAgent ||
		adopted.Name != "oldbox" {
		t.Errorf("the adopted machine is:\n%s\nand the new card:\n%s", adopted, m)
	}
	s.AwaitReady("card")
	card.PowerCut()
	if after := s.Run(vm, own); after != before || nodeUID(s, "oldbox") != uid {
		t.Errorf("the Node is another, or the machine had:\n%s\nand has:\n%s", before, after)
	}
	wantContains(t, "the copy of its unit", s.Run(vm, "cat /var/lib/prole/replaced"+unit), "from=installer")

	s.Say("its data moves to another disk, on request")
	out, err := vm.Run("mkdir /srv/here && prole-firstboot move-data /srv/here --yes 2>&1")
	if err == nil || !strings.Contains(out, "nothing was moved") {
		t.Errorf("a move to the same filesystem: %v\n%s", err, out)
	}
	s.Run(vm, "mkfs.ext4 -q -L ssd $(ls "+spare+" | head -n1) && mkdir /ssd && "+
		"echo 'LABEL=ssd /ssd ext4 defaults 0 2' >>/etc/fstab && udevadm settle && mount /ssd && mkdir /ssd/k3s")
	s.Run(vm, "systemd-run -u move prole-firstboot move-data /ssd/k3s --yes")
	s.AwaitStatus(vm.Addr, "runs from the other disk", func(m protocol.Status) bool {
		return m.State == protocol.StateJoined && m.DataDisk != adopted.DataDisk
	})
	wantContains(t, "its data", s.Run(vm, "cat /ssd/k3s/storage/pvc/log; ls /var/lib/rancher/k3s.before-move"),
		"started", "server")
	if nodeUID(s, "oldbox") != uid {
		t.Error("after the move the Node is another")
	}
}

func TestDay2InstallsFromAStick(t *testing.T) {
	onOneCore(t)
	s := newVMScene(t, "")
	internal := s.Lab.Disk(lab.DiskConfig{Bus: lab.Virtio, Size: 4 * lab.GiB})
	vm := s.Boot(lab.VMConfig{
		Name: "agent", Image: s.Build("x86", config.RoleAgent), CardBus: lab.USB, CardSize: 4 * lab.GiB,
		Disks: []*lab.Disk{internal},
	})
	startServer(s)
	before := s.AwaitJoined(vm.Addr)
	s.AwaitReady(before.Name)
	s.Deploy("web", before.Name, "/var/lib/rancher/k3s/storage/pvc",
		"echo started >>/host/log; trap exit TERM; while :; do sleep 5; done")
	uid, stick := nodeUID(s, before.Name), s.Run(vm, "lsblk -no PKNAME $(findmnt -no SOURCE /)")
	wantSame := func(vm *lab.VM, starts int) {
		t.Helper()
		if m := s.AwaitJoined(vm.Addr); m.Key != before.Key || m.Name != before.Name || nodeUID(s, m.Name) != uid {
			t.Errorf("it was:\n%s\nand is:\n%s", before, m)
		}
		wantContains(t, "its root and its boot partition", s.Run(vm,
			"echo $(findmnt -no SOURCE /) $(findmnt -no SOURCE /boot/efi | cut -c1-7)"), "/dev/vd", "3 /dev/vd")
		s.AwaitRun(vm, "its pod has its volume", "wc -l </var/lib/rancher/k3s/storage/pvc/log", strconv.Itoa(starts))
	}

	wantRefusal(t, s, "cannot take the system", "install", before.Name, stick, "--yes")
	wantRefusal(t, s, "add --yes", "install", before.Name, before.DataDisk)
	s.Run(vm, "systemctl stop boot-efi.mount") // as after a boot in which systemd gave up on it
	mustCLI(s, "install", before.Name, before.DataDisk, "--yes")
	s.Say("installed, and booted with the stick in")
	wantSame(vm, 2)
	s.Run(vm, "sync")
	vm.PowerCut()

	s.Say("the same machine without the stick, by UEFI this time")
	alone := s.Boot(lab.VMConfig{Name: "alone", Machine: lab.UEFI, Image: internal.Path})
	wantSame(alone, 3)
	wantHealthySystem(t, s, alone)
	wantRefusal(t, s, "on an internal disk already", "install", before.Name, "vda", "--yes")
}
