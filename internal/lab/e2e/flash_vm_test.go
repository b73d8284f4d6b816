//go:build linux && e2e && vm

package e2e

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/prole-image/prole-image/internal/image/flash/flashtest"
	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/shared/config"
)

func TestOperateFlashedOverRandomBytesBoots(t *testing.T) {
	s := newVMScene(t, "")
	image := filepath.Join(s.Lab.Dir(), "agent.img.zst")
	s.Build("x86", config.RoleAgent, "-o", image)

	// A power of two, so that the VM's copy of the card ends where the card does.
	card := flashtest.Noise(t, 4*lab.GiB)
	out, err := exec.Command(s.Binary("./cmd/prole-image", "amd64"), "flash", image, flashtest.Loop(t, card),
		"--yes").CombinedOutput()
	if err != nil {
		t.Fatalf("prole-image flash: %v\n%s", err, out)
	}
	s.Say("flashed:\n%s", out)
	fixture.Fsck(t, card)

	vm := s.Boot(lab.VMConfig{Name: "flashed", Image: card, CardBus: lab.Virtio, NoTools: true})
	// Root grows over the random bytes, which is where a block that was wrongly skipped would show.
	s.AwaitRun(vm, "root fills the card", "df -BG --output=size /", "4G")
	if count := s.Run(vm, "cat /sys/fs/ext4/*/errors_count | sort -u"); count != "0" {
		t.Errorf("the kernel has found %s errors in root", count)
	}
	s.AwaitRun(vm, "prole-firstboot runs", "systemctl show -p ActiveState prole-firstboot", "=active")
}
