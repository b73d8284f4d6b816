//go:build linux && e2e && vm

package e2e

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestHostsTwoCardsOfOneNameShareNoAddress(t *testing.T) {
	s := newVMScene(t, "")
	static := s.LAN.Nth(5)
	s.Configure(fmt.Sprintf("nodes: [{name: pi3, address: %s/24, gateway: %s}]\n", static, s.LAN.Addr))
	image, card := s.Build("x86", config.RoleAgent), s.Lab.Disk(lab.DiskConfig{Size: 4 * lab.GiB}).Path
	if out, err := exec.Command(s.Binary("./cmd/prole-image", "amd64"), "flash", image, card, "--name", "pi3",
		"--yes").CombinedOutput(); err != nil {
		t.Fatalf("prole-image flash: %v\n%s", err, out)
	}
	boot := func(name string) *lab.VM {
		return s.Boot(lab.VMConfig{
			Name: name, Image: card, CardBus: lab.USB, Disks: []*lab.Disk{s.Lab.Disk(lab.DiskConfig{})},
		})
	}
	one, loser := boot("one"), boot("two")
	s.Server()
	joined, blocked := awaitOneOfTwo(s, "pi3", reason.AddressTaken)
	s.Say("they say:\n%s\n%s", joined, blocked)
	if blocked.Address == one.Addr.String() {
		loser = one
	}
	if joined.Address != static.String() || strings.Contains(s.Run(loser, "ip -brief address"), static.String()+"/") {
		t.Errorf("%s is not the member's alone", static)
	}
	s.AwaitReady("pi3")
}
