//go:build linux && e2e && vm

package e2e

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/shared/config"
)

func TestUpkeepShutsDownABootedMachine(t *testing.T) {
	onOneCore(t)
	s := newVMScene(t, "")
	data := s.Lab.Disk(lab.DiskConfig{Size: 4 * lab.GiB})
	vm := s.Boot(lab.VMConfig{Name: "agent", Image: s.Build("x86", config.RoleAgent), Disks: []*lab.Disk{data}})
	server := startServer(s)
	name := s.AwaitJoined(vm.Addr).Name
	s.AwaitReady(name)
	apply(s, unevictable(name))
	s.Deploy("held", name, "/var/lib/rancher/pods", farewell("held"))
	s.MustKubectl("create", "pdb", "held", "--selector", "app=held", "--min-available", "1")
	awaitPods := func() { s.AwaitRun(vm, "the three pods run", "pgrep -cf '^sh -c note'", "3") }
	awaitPods()
	pod := s.AwaitPod("held")

	_, err := vm.Run("prole-firstboot shutdown --all </dev/null")
	if err == nil || !strings.Contains(err.Error(), "not a server") {
		t.Errorf("an agent is asked to lead: %v", err)
	}
	began := time.Now()
	mustCLI(s, "shutdown", "--all", "--yes")
	s.Must(vm.WaitOff(s.Timeout))
	awaitPowerOff(s, server)
	took := time.Since(began)
	s.Say("the cluster was off after %v", took.Round(time.Second))
	if took > 4*time.Minute {
		t.Error("the shutdown has waited for the disruption budget")
	}
	wantInOrder(t, "the server's log", server.Process.Log(), "Cordoning", "Powering off "+name, "Powering off server")
	super := runTool(t, "dumpe2fs", "-h", data.Path)
	if !regexp.MustCompile(`state: +clean`).MatchString(super) || strings.Contains(super, "needs_recovery") {
		t.Errorf("the data disk is not clean:\n%s", super)
	}

	s.Say("the agent is powered on first")
	vm.PowerOn()
	s.Must(vm.WaitSSH(s.Timeout))
	server.Start(fast...)
	s.AwaitJoined(vm.Addr)
	log := s.Run(vm, lastShutdown)
	for _, pod := range []string{"held", "loose", "daemon"} {
		told, saved := uptimeOf(t, log, pod+" told"), uptimeOf(t, log, pod+" saved")
		s.Say("%s was told at %.1f s, and had saved at %.1f s", pod, told, saved)
		if pod != "daemon" && saved > uptimeOf(t, log, "daemon told") {
			t.Errorf("the DaemonSet's pod did not outlast %s", pod)
		}
	}
	s.AwaitKubectl("all are schedulable", "[]", "get", "nodes", "-o", "jsonpath=[{.items[*].spec.unschedulable}]")
	awaitPods()
	if again := s.AwaitPod("held"); again != pod {
		t.Errorf("the pod %s was replaced by %s", pod, again)
	}
}
