//go:build linux && e2e

package e2e

import (
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
)

// consolePatience is for text that has already been written.
const consolePatience = time.Minute

// wantHealthySystem checks that the boot ended, with no failed unit and with the cgroup flags.
func wantHealthySystem(t *testing.T, s *scenario.Scene, vm *lab.VM) {
	t.Helper()
	if state := s.Run(vm, "systemctl is-system-running --wait || systemctl --failed"); state != "running" {
		t.Errorf("%s is %s", vm.Name, state)
	}
	wantContains(t, vm.Name+"'s kernel command line", s.Run(vm, "cat /proc/cmdline"), "cgroup_memory=1", "cgroup_enable=memory")
}

func wantInOrder(t *testing.T, what, got string, wants ...string) {
	t.Helper()
	rest := got
	for _, want := range wants {
		var found bool
		if _, rest, found = strings.Cut(rest, want); !found {
			t.Errorf("%s lacks %q in the order %q:\n%s", what, want, wants, got)
			return
		}
	}
}
