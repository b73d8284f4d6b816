//go:build linux && e2e && vm

package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const smallDisk = 256 << 20

func runTool(t *testing.T, name string, args ...string) string {
	t.Helper()
	out, err := exec.Command(labtest.Tool(t, name), args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", name, err, out)
	}
	return string(out)
}

func checksum(t *testing.T, d *lab.Disk) string {
	t.Helper()
	return runTool(t, "cksum", d.Path) // a hash of some gigabytes would take a minute
}

// cardFiles lists what the card itself holds below the data's mount points, which a bind of root alone lays bare.
const cardFiles = `mkdir -p /run/card && mount --bind --make-private / /run/card && cd /run/card &&
	find var/lib/rancher var/lib/kubelet etc/rancher var/log/pods var/lib/prole/data -mindepth 1
	cd / && umount /run/card`

func TestStorageChoosesAndKeepsItsDisk(t *testing.T) {
	onOneCore(t)
	s := newVMScene(t, "")
	files := s.Lab.Dir()
	s.Must(os.WriteFile(filepath.Join(files, "thesis.txt"), []byte("the only copy"), 0o644))
	foreign := s.Lab.Disk(lab.DiskConfig{Size: smallDisk})
	runTool(t, "mkfs.ext4", "-q", "-L", "photos", "-d", files, foreign.Path)
	data, spare := s.Lab.Disk(lab.DiskConfig{Size: 4 * lab.GiB}), s.Lab.Disk(lab.DiskConfig{Size: smallDisk})
	untouched := map[*lab.Disk]string{foreign: checksum(t, foreign), spare: checksum(t, spare)}

	vm := s.Boot(lab.VMConfig{Name: "agent", Image: s.Build("x86", config.RoleAgent), Disks: []*lab.Disk{foreign}})
	s.Server()

	s.Say("a disk full of someone's files")
	wantContains(t, "the reason", s.AwaitBlocked(vm.Addr, reason.DataDiskChoice).Reason.Message, "photos")

	s.Say("two blank disks")
	s.Run(vm, "systemctl stop prole-firstboot")
	vm.Plug(data)
	vm.Plug(spare)
	s.AwaitRun(vm, "three disks are there", "lsblk -dno name | grep -c sd", "3")
	s.Run(vm, "systemctl start prole-firstboot")
	blocked := s.AwaitBlocked(vm.Addr, reason.DataDiskChoice)
	if strings.Count(blocked.Reason.Message, "blank") != 2 {
		t.Errorf("the reason does not list two blank disks: %s", blocked.Reason.Message)
	}
	device := s.Run(vm, "realpath /dev/disk/by-id/usb-*"+data.Serial+"*")
	if _, err := s.CLI("claim", blocked.Name, device); err == nil ||
		!strings.Contains(err.Error(), "erases all of this disk") {
		t.Errorf("claim with nobody to ask: %v", err)
	}
	wantContains(t, "the disk", s.Run(vm, "blkid -p "+device+" || echo blank"), "blank")
	_, err := s.CLI("claim", blocked.Name, device, "--yes")
	s.Must(err)
	name := s.AwaitJoined(vm.Addr).Name
	s.AwaitReady(name)
	node := nodeUID(s, name)

	s.Say("the disk is pulled under load")
	s.Deploy("load", name, "/var/lib/rancher/load",
		"while :; do date >>/host/log; head -c 200000 /dev/urandom >/host/junk; sync; sleep 1; done")
	s.Run(vm, "echo kept >/var/lib/rancher/proof; sync")
	vm.Pull(data)
	s.AwaitBlocked(vm.Addr, reason.DataDiskMissing)
	s.AwaitRun(vm, "k3s and its containers have ended",
		"pgrep -l 'k3s|kubelet|containerd' || pgrep -f 'host/[j]unk|sleep [2]147' || echo none", "none")
	if _, err := vm.Run("systemctl start k3s-agent"); err == nil {
		t.Error("k3s started without its disk")
	}
	if left := s.Run(vm, cardFiles); left != "" {
		t.Errorf("the card got:\n%s", left)
	}
	vm.Plug(data)
	s.AwaitJoined(vm.Addr)
	s.AwaitRun(vm, "the pod writes again",
		"cd /var/lib/rancher; rm -f load/log; sleep 5; test -s load/log && cat proof", "kept")

	s.Say("the disk is full, and then fails")
	s.Run(vm, "cd /var/lib/rancher; fallocate -l $(df -B1 --output=avail . | tail -n1) fill")
	s.AwaitBlocked(vm.Addr, reason.DataDiskFull)
	s.Run(vm, "rm /var/lib/rancher/fill")
	s.AwaitJoined(vm.Addr)
	s.Run(vm, "sync; echo lab >/sys/fs/ext4/$(basename $(findmnt -nvo source /var/lib/rancher))/trigger_fs_error")
	s.AwaitBlocked(vm.Addr, reason.DataDiskReadOnly)

	s.Say("the disk is late, and a blank one is not")
	vm.PowerCut()
	vm.Pull(data)
	vm.PowerOn()
	s.AwaitBlocked(vm.Addr, reason.DataDiskMissing)
	vm.Plug(data)
	if s.AwaitJoined(vm.Addr).Name != name || nodeUID(s, name) != node {
		t.Error("it is another node")
	}
	wantInOrder(t, "the journal", s.Run(vm, "journalctl -b -o cat -u prole-firstboot"), "repaired a filesystem",
		"mounted the data disk")

	vm.PowerCut()
	for disk, sum := range untouched {
		if checksum(t, disk) != sum {
			t.Errorf("the disk %s was written to", disk.Serial)
		}
	}
}

func TestStorageRefusesTheCard(t *testing.T) {
	onOneCore(t)
	s := newVMScene(t, "")
	// Root is not grown, which leaves room on the card for LVM.
	base := s.Base(netconf.Connman, scenario.Mask("grow-root.service"))
	reader := s.Lab.Disk(lab.DiskConfig{Size: smallDisk, Removable: true})
	blank := checksum(t, reader)
	vm := s.Boot(lab.VMConfig{
		Name: "agent", Image: s.Build("x86", config.RoleAgent, "--base", base), CardSize: 4 * lab.GiB, NoTools: true,
		Disks: []*lab.Disk{reader},
	})
	s.Server()

	s.AwaitBlocked(vm.Addr, reason.DataOnRemovable)
	if checksum(t, reader) != blank {
		t.Error("the card in the reader was written to")
	}
	vm.Plug(s.Lab.Disk(lab.DiskConfig{}))
	s.AwaitJoined(vm.Addr)

	const target = "/var/lib/rancher/k3s/storage"
	for _, detour := range []struct {
		name, mount, through string
		code                 reason.Code
	}{
		{"a bind mount", "mkdir -p /srv/data; mount --bind /srv/data $at", "mmcblk0", reason.DataOnSD},
		{"a loop file", "truncate -s 32M /srv/file; mkfs.ext4 -q /srv/file; mount -o loop /srv/file $at",
			"loop", reason.DataOnSD},
		{"LVM", `echo ,64M | sfdisk -qf --no-reread --no-tell-kernel --append /dev/mmcblk0; partx -a --nr 4 /dev/mmcblk0
			vgcreate -q lab /dev/mmcblk0p4; lvcreate -qy -n data -l 100%FREE lab
			mkfs.ext4 -q /dev/lab/data; mount /dev/lab/data $at`, "mmcblk0", reason.DataOnSD},
		{
			"a card in a reader", "card=$(realpath /dev/disk/by-id/usb-*" + reader.Serial +
				"*); mkfs.ext4 -q $card; mount $card $at", "removable", reason.DataOnRemovable,
		},
	} {
		s.Say("%s", detour.name)
		// With the node's own service stopped, only the unit's guard stands in the way.
		s.Run(vm, "set -e; systemctl stop prole-firstboot; at="+target+"; mkdir -p $at; "+detour.mount)
		if _, err := vm.Run("systemctl restart k3s-agent"); err == nil {
			t.Errorf("with %s, systemctl restarted k3s", detour.name)
		}
		wantContains(t, "k3s's journal",
			s.Run(vm, "journalctl -o cat -u k3s-agent | grep ^prole-firstboot: | tail -n1"), string(detour.code),
			target, detour.through)
		s.Run(vm, "systemctl start prole-firstboot")
		wantContains(t, "the reason", s.AwaitBlocked(vm.Addr, detour.code).Reason.Message, target, detour.through)
		wantContains(t, "k3s", s.Run(vm, "pgrep -x k3s || echo none"), "none")
		s.Run(vm, "umount "+target)
		s.AwaitJoined(vm.Addr)
	}
}

func TestStorageSurvivesPowerCutsAndAReflash(t *testing.T) {
	onOneCore(t)
	s := newVMScene(t, "")
	// A slow disk makes formatting and enrolment last long enough to be hit.
	data := s.Lab.Disk(lab.DiskConfig{Size: 2 * lab.GiB, BytesPerSecond: 512 << 10})
	vm := s.Boot(lab.VMConfig{
		Name: "agent", Image: s.Build("x86", config.RoleAgent), CardBus: lab.USB, NoTools: true,
		Disks: []*lab.Disk{data},
	})
	server := startServer(s)

	// While a format is under way, there is a stamp 1 MiB before the disk's end.
	stamped := func() bool { return bytes.HasPrefix(readAt(s, data.Path, 2*lab.GiB-1<<20), []byte("prole-image")) }
	hurry(s, "mkfs has begun", func() bool {
		return stamped() && len(bytes.Trim(readAt(s, data.Path, 4096), "\x00")) > 0
	})
	vm.PowerCut()
	if !stamped() {
		t.Fatal("the power cut came after the format")
	}

	vm.PowerOn()
	hurry(s, "the server has admitted the node", func() bool {
		return strings.Contains(server.Process.Log(), "admitted")
	})
	vm.PowerCut()

	vm.PowerOn()
	first := s.AwaitJoined(vm.Addr)
	if admitted := strings.Count(server.Process.Log(), "admitted"); admitted != 2 {
		t.Errorf("the node was admitted %d times, so the power cut missed the enrolment", admitted)
	}
	node, password := nodeUID(s, first.Name), s.Run(vm, "cat "+passwordFile+"; sync")

	// The new card differs in all that the disk must overrule: name, role and k3s.
	older := filepath.Join(s.Lab.Dir(), "k3s")
	s.Must(os.WriteFile(older, bytes.ReplaceAll([]byte(readFile(t, s.Binary(scenario.StandIn, "amd64"))),
		[]byte("v1.34.3+standin1"), []byte("v1.34.2+standin1")), 0o755))
	wantContains(t, "the other k3s", runTool(t, older, "--version"), "v1.34.2")
	s.Configure(fmt.Sprintf("nodes: [{match: %q, name: renamed}]", vm.MAC))
	vm.Reflash(s.Build("x86", config.RoleInit, "--k3s", older))
	vm.PowerOn()
	again := s.AwaitJoined(vm.Addr)
	if again.Name != first.Name || again.Role != config.RoleAgent || again.Key != first.Key ||
		again.K3sVersion != first.K3sVersion {
		t.Errorf("before the reflash:\n%s\nafter it:\n%s", first, again)
	}
	if s.Run(vm, "cat "+passwordFile) != password || nodeUID(s, first.Name) != node {
		t.Error("the node password or the Node has changed")
	}
	wantContains(t, "the card's k3s and name", s.Run(vm, "k3s --version; hostname"), first.K3sVersion, first.Name)
}

// hurry waits for a moment that passes too quickly for Await.
func hurry(s *scenario.Scene, what string, now func() bool) {
	s.T.Helper()
	for deadline := time.Now().Add(scenario.Timeout); !now(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.Must(errors.New("it never happened that " + what))
		}
	}
	s.Say("%s", what)
}

func readAt(s *scenario.Scene, path string, offset int64) []byte {
	f, err := os.Open(path)
	s.Must(err)
	defer f.Close()
	block := make([]byte, 4096)
	_, err = f.ReadAt(block, offset)
	s.Must(err)
	return block
}
