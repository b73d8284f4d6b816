//go:build linux && e2e && vm

package e2e

import (
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestOperateBootedMachine(t *testing.T) {
	s := newVMScene(t, "")
	data := s.Lab.ShopDisk(lab.DiskConfig{}, lab.ExFAT, "photos", map[string][]byte{"cat.jpg": []byte("a cat")})
	vm := s.Boot(lab.VMConfig{
		Name: "server", Image: s.Build("x86", config.RoleInit), MemoryMiB: 2048, Disks: []*lab.Disk{data},
	})
	name := s.AwaitBlocked(vm.Addr, reason.DataDiskChoice).Name
	me := newLaptop(t, s)

	s.Say("the node is blocked")
	wantContains(t, "status", me.run(0, "status"), "blocked: storage", "photos", "prole-image claim "+name+" DISK")
	wantContains(t, "logs", me.run(0, "logs", name), "prole-firstboot[", string(reason.DataDiskChoice))

	s.Say("claim frees it")
	follow := me.follow(name)
	me.run(0, "claim", name, s.Run(vm, "realpath /dev/disk/by-id/usb-*"+data.Serial+"*:0"), "--yes")
	me.await(follow, "an operator claims a disk")
	// k3s's unit had logged nothing when the following began.
	me.await(follow, ` k3s\[`)
	me.interrupt(follow)
	s.AwaitRun(vm, "journalctl has ended with its reader", "pgrep -x journalctl || echo none", "none")
	me.run(0, "status", "--wait", "1", "--timeout", scenario.Timeout.String())

	s.Say("kubeconfig makes kubectl work")
	s.AwaitJoined(vm.Addr)
	me.run(0, "kubeconfig")
	me.wantKubectl("node/"+name, "get", "nodes", "-o", "name")

	logs := me.run(0, "logs", name, "-n", "100000")
	wantContains(t, "logs", logs, "mounted the data disk", " k3s[", "an operator got a kubeconfig")
	if strings.Contains(logs, " sshd") {
		t.Error("logs shows a unit that is neither ours nor k3s's")
	}
}
