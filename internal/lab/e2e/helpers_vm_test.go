//go:build linux && e2e && vm

package e2e

import (
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
)

// consoleTimeout is for text that has already been written.
const consoleTimeout = time.Minute

// wantHealthySystem checks that the boot ended, with no failed unit and with the cgroup flags.
func wantHealthySystem(t *testing.T, s *scenario.Scene, vm *lab.VM) {
	t.Helper()
	if state := s.Run(vm, "systemctl is-system-running --wait || systemctl --failed"); state != "running" {
		t.Errorf("%s is %s", vm.Name, state)
	}
	wantContains(t, vm.Name+"'s kernel command line", s.Run(vm, "cat /proc/cmdline"), "cgroup_memory=1",
		"cgroup_enable=memory")
}

// newVMScene is for a scenario that boots machines. It has the processor to itself, unless it has called onOneCore.
func newVMScene(t *testing.T, settings string) *scenario.Scene {
	t.Helper()
	needLab(t)
	return scenario.New(t, settings)
}

// onOneCore runs a scenario that has one machine on at a time beside others.
func onOneCore(t *testing.T) { parallel(t, scenesPerCore) }
