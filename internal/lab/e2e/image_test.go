//go:build linux && e2e

package e2e

import (
	"os/exec"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/shared/config"
)

func TestJoinImagePassesFsckAndSystemd(t *testing.T) {
	wantValidImage(t, newScene(t, "").Build("x86", config.RoleAuto))
}

func wantValidImage(t *testing.T, image string) {
	t.Helper()
	fixture.Fsck(t, image)
	root := fixture.Extract(t, image)
	verify := exec.Command(labtest.Tool(t, "systemd-analyze"), "verify", "--man=no", "--root", root,
		"prole-firstboot.service", "prole-drain.service", "prole-hostkeys.service", "k3s.service", "k3s-agent.service",
		"prole-journal.service")
	if out, err := verify.CombinedOutput(); err != nil {
		t.Errorf("systemd-analyze verify: %v\n%s", err, out)
	}
}
