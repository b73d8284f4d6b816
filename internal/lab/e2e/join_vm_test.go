//go:build linux && e2e && vm

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestJoinDemo(t *testing.T) {
	s := newVMScene(t, "")
	d := s.Demo()
	// Only a real kubelet has a container runtime to report.
	runtimes := s.MustKubectl("get", "nodes", "-o", "jsonpath={.items[*].status.nodeInfo.containerRuntimeVersion}")
	if strings.Count(runtimes, "containerd://") != 2 {
		t.Errorf("the Nodes' runtimes are %q", runtimes)
	}
	for _, vm := range []*lab.VM{d.Server, d.Agent} {
		wantHealthySystem(t, s, vm)
		wantContains(t, vm.Name+"'s disks", s.Run(vm,
			"cat /sys/block/mmcblk0/device/type; findmnt -nvo source /; findmnt -nvo source /var/lib/rancher"),
			"SD\n/dev/mmcblk0p3\n/dev/sda")
	}
	if identity := "cat /etc/machine-id"; s.Run(d.Server, identity) == s.Run(d.Agent, identity) {
		t.Error("both machines have one machine ID")
	}
}

func TestJoinPi4(t *testing.T) {
	onOneCore(t)
	s := newVMScene(t, "kernel-args: [lab.marker=1]")
	image := s.Build("rpi4", config.RoleAgent)
	wantValidImage(t, image)
	pi := s.Boot(lab.VMConfig{Name: "pi", Machine: lab.Pi4, Image: image})
	s.Server()

	blocked := s.AwaitBlocked(pi.Addr, reason.DataOnSD)
	wantContains(t, "the reason", blocked.Reason.Message, "SD card mmcblk")
	_, err := pi.WaitConsole(0, `is blocked \(data-on-sd\).\n.*SD card mmcblk`, consoleTimeout)
	s.Must(err)
	for _, command := range []string{
		"prole-firstboot status", "systemctl status prole-firstboot", "journalctl -u prole-firstboot",
		"cat /etc/issue.d/prole.issue", "cat /boot/firmware/prole-status.txt",
	} {
		wantContains(t, command, s.Run(pi, command), "data-on-sd", "SD card mmcblk")
	}
	wantContains(t, "the kernel's command line", s.Run(pi, "cat /proc/cmdline"), "lab.marker=1")
	wantContains(t, "k3s",
		s.Run(pi, "systemctl show -P ActiveState k3s-agent; ls -A /var/lib/rancher; echo end"), "inactive\nend")

	pi.Plug(s.Lab.Disk(lab.DiskConfig{}))
	name := s.AwaitJoined(pi.Addr).Name
	s.AwaitKubectl("the Pi's Node is there", "arm64", "get", "node", name,
		"-o", "jsonpath={.status.nodeInfo.architecture}")
	wantContains(t, "the file on the boot partition", s.Run(pi, "cat /boot/firmware/prole-status.txt"), "has joined")
	wantHealthySystem(t, s, pi)
}

func TestJoinRebootDrains(t *testing.T) {
	onOneCore(t)
	s := newVMScene(t, "")
	vm := s.Boot(lab.VMConfig{Name: "agent", Image: s.Build("x86", config.RoleAgent), CardBus: lab.Virtio})
	s.Server()
	name := s.AwaitJoined(vm.Addr).Name
	s.AwaitReady(name)
	// The pod needs five seconds to say farewell, which it gets only from an eviction that is waited for.
	s.Deploy("web", name, "/var/lib/rancher/web",
		"trap 'sleep 5; echo farewell >>/host/log; exit' TERM; while :; do sleep 1; done")
	node, pod := nodeUID(s, name), s.AwaitPod("web")

	s.Reboot(vm)
	if got := s.MustKubectl("get", "node", name, "-o", "jsonpath={.spec.unschedulable}"); got != "true" {
		t.Errorf("while the machine boots, unschedulable is %q", got)
	}
	if left := s.MustKubectl("get", "pods", "--field-selector", "spec.nodeName="+name, "-o", "name"); left != "" {
		t.Errorf("the node went down with %s", left)
	}
	s.AwaitReady(name)
	if nodeUID(s, name) != node || s.AwaitPod("web") == pod {
		t.Error("it is another Node, or the same pod")
	}
	wantContains(t, "the pod's log", s.Run(vm, "cat /var/lib/rancher/web/log"), "farewell")
	wantInOrder(t, "the last boot's journal", s.Run(vm, "journalctl -b -1 -o cat -u prole-drain -u k3s-agent"),
		"cordoned", "evicted", "drained", "Stopping k3s-agent.service")
	wantHealthySystem(t, s, vm)

	pod = s.AwaitPod("web")
	wantStuckLoopRestarted(t, s, vm)
	s.Run(vm, "systemctl restart prole-drain prole-firstboot; systemctl stop k3s-agent")
	if s.AwaitPod("web") != pod || s.MustKubectl("get", "node", name, "-o", "jsonpath={.spec.unschedulable}") != "" {
		t.Error("stopping the units drained the node")
	}
	wantContains(t, "the containers", s.Run(vm, "pgrep -fa 'echo [f]arewell'"), "trap")
}

// wantStuckLoopRestarted holds up the loop of a joined agent that runs the pod "web", and has systemd end that.
func wantStuckLoopRestarted(t *testing.T, s *scenario.Scene, vm *lab.VM) {
	t.Helper()
	const (
		watchdog = 20 * time.Second
		show     = "systemctl show prole-firstboot -p MainPID -p NRestarts -p WatchdogUSec"
		workload = "systemctl show k3s-agent -p MainPID; pgrep -of 'echo [f]arewell'"
		dropIn   = "/run/systemd/system/prole-firstboot.service.d"
		// Each pass opens this, and open(2) of a FIFO waits for a writer, whatever the step's deadline.
		fifo = paths.TrialDir + "/journal.json"
	)
	wantContains(t, "the unit as shipped", s.Run(vm, show), "WatchdogUSec=5min", "NRestarts=0")
	before := s.Run(vm, workload)

	healthy := s.Run(vm, fmt.Sprintf(`mkdir %[1]s && printf '[Service]\nWatchdogSec=%[2]v\n' >%[1]s/short.conf &&
		systemctl daemon-reload && systemctl restart prole-firstboot && %[3]s`, dropIn, watchdog, show))
	wantContains(t, "the unit with the drop-in", healthy, fmt.Sprint("WatchdogUSec=", watchdog), "NRestarts=0")
	unfedUntil := time.Now().Add(watchdog)
	s.AwaitJoined(vm.Addr)
	time.Sleep(time.Until(unfedUntil))
	if now := s.Run(vm, show); now != healthy {
		t.Fatalf("a healthy node went from\n%s\nto\n%s", healthy, now)
	}

	// Without its name the FIFO holds up this process for ever, and not the next.
	s.Run(vm, fmt.Sprintf(`mkdir -p %[1]s && mkfifo %[2]s && pid=$(systemctl show -P MainPID prole-firstboot) &&
		timeout 60 sh -c "until grep -qs -e wait_for_partner -e fifo_open /proc/$pid/task/*/wchan; do sleep 1; done" &&
		rm %[2]s`, paths.TrialDir, fifo))
	s.Say("the loop is stuck")
	s.AwaitJoined(vm.Addr)
	if now := s.Run(vm, show); now != healthy {
		t.Errorf("the stuck process did not answer `status`: the unit went from\n%s\nto\n%s", healthy, now)
	}

	s.AwaitRun(vm, "systemd has restarted the program", show, "NRestarts=1")
	s.AwaitJoined(vm.Addr)
	// Go answers SIGABRT with the stacks, which name the step, and exits without a core file.
	// journald reads the program's lines and systemd's in no fixed order.
	journal := s.Run(vm, "journalctl --sync && journalctl -b -o cat -u prole-firstboot")
	wantInOrder(t, "the program's lines", journal, "SIGABRT: abort", "(*Revisions).Resume")
	wantInOrder(t, "systemd's lines", journal, "Watchdog timeout", "code=exited, status=2", "result 'watchdog'")
	if after := s.Run(vm, workload); after != before {
		t.Errorf("the processes of k3s and of the pod went from\n%s\nto\n%s", before, after)
	}
	s.Run(vm, "rm -r "+dropIn+" && systemctl daemon-reload")
}
