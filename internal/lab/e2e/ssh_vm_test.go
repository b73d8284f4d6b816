//go:build linux && e2e && vm

package e2e

import (
	"fmt"
	"os/exec"
	"testing"

	"github.com/prole-image/prole-image/internal/image/flash/flashtest"
	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/lab/terminal"
	"github.com/prole-image/prole-image/internal/shared/config"
)

func TestHostsSSH(t *testing.T) {
	s := newVMScene(t, "")
	image, card := s.Build("x86", config.RoleAgent), s.Lab.Disk(lab.DiskConfig{Size: 4 * lab.GiB}).Path
	if out, err := exec.Command(s.Binary("./cmd/prole-image", "amd64"), "flash", image, flashtest.Loop(t, card),
		"--name", "pi3", "--yes").CombinedOutput(); err != nil {
		t.Fatalf("prole-image flash: %v\n%s", err, out)
	}
	vm := s.Boot(lab.VMConfig{
		Name: "flashed", Image: card, CardBus: lab.USB, Disks: []*lab.Disk{s.Lab.Disk(lab.DiskConfig{})},
	})
	s.Server()
	if name := s.AwaitJoined(vm.Addr).Name; name != "pi3" {
		t.Fatalf("the card has joined as %s", name)
	}
	s.AwaitReady("pi3")
	me := newLaptop(t, s)
	before := wantLogin(t, s, me, vm)
	wantDescribed(t, s, me, vm)

	s.Say("ssh has the terminal")
	term := me.sshTerminal("pi3")
	term.Await("admin@pi3:")
	term.Type("stty size; exit 3" + terminal.Enter)
	if term.Await("60 80"); term.Wait() != 3 {
		t.Errorf("the shell's status is lost:\n%s", term.Screen())
	}

	s.Say("ssh refuses a key that the node has not given")
	s.Run(vm, "cd /etc/ssh && mkdir kept && mv ssh_host_*.pub kept && echo '"+secondKey+"' >ssh_host_ed25519_key.pub")
	wantContains(t, "ssh", me.ssh(sshFailed, "", "pi3", "--", "true"), "Host key verification failed")

	s.Run(vm, "sync")
	vm.Reflash(card)
	vm.PowerOn()
	s.Must(vm.WaitSSH(scenario.Timeout))
	s.AwaitJoined(vm.Addr)
	if after := wantLogin(t, s, me, vm); after == before {
		t.Errorf("the reflash has kept the host key %s", after)
	}
	wantIdentified(t, s, me, vm)
}

// wantLogin returns the host key.
func wantLogin(t *testing.T, s *scenario.Scene, me laptop, vm *lab.VM) string {
	s.Must(vm.WaitSSH(scenario.Timeout))
	key := s.Run(vm, "ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key.pub | cut -d' ' -f2")
	out := me.ssh(7, "a line\n", "pi3", "-o", "LogLevel=DEBUG1", "--", `echo "$USER@$(hostname) has $(cat)"; exit 7`)
	wantContains(t, "ssh", out, "admin@pi3 has a line", key, "is known and matches")
	// The server is no VM, and has no sshd.
	wantContains(t, "ssh --all", me.ssh(1, "", "--all", "--", "uname", "-n"), "pi3: pi3\n", "server has no sshd")
	s.Say("logged in with the host key %s", key)
	return key
}

func wantDescribed(t *testing.T, s *scenario.Scene, me laptop, vm *lab.VM) {
	wide := me.run(0, "status", "--wide")
	s.Say("status --wide:\n%s", wide)
	wantContains(t, "status --wide", wide, "QEMU Standard PC", vm.Serial, vm.MAC.String(), s.Run(vm, "uname -r"),
		s.Run(vm, `. /etc/os-release; echo "$PRETTY_NAME"`))
	var from, till int64
	_, _ = fmt.Sscanf(s.Run(vm, "cut -d. -f1 /proc/uptime"), "%d", &from)
	got := me.report().Machines[0].UptimeSeconds
	_, _ = fmt.Sscanf(s.Run(vm, "cut -d. -f1 /proc/uptime"), "%d", &till)
	if got < from || got > till {
		t.Errorf("the uptime is %d, and not from %d to %d", got, from, till)
	}
	wantContains(t, "status --nodes", me.run(0, "status", "--nodes"), fmt.Sprintf("- match: %q", vm.MAC), "name: pi3")
	if s.Run(vm, "grep -rl "+vm.Serial+" /run/prole /run/motd.d /etc/issue.d || true") != "" {
		t.Error("the serial number, which only root may read, is in a file for all")
	}
}

// wantIdentified has the kernel drive a keyboard's LED under the name of a Pi's.
func wantIdentified(t *testing.T, s *scenario.Scene, me laptop, vm *lab.VM) {
	from := vm.Mark()
	wantContains(t, "identify", me.run(0, "identify", "pi3"), "has no LED", "marks its console")
	if _, err := vm.WaitConsole(from, `prole: this is pi3 \(5\d s\)`, consoleTimeout); err != nil {
		t.Error(err)
	}

	const (
		trigger = `grep -o '\[.*\]' /sys/class/leds/ACT/trigger`
		seen    = `for i in $(seq 30); do cat /sys/class/leds/ACT/brightness; sleep .07; done | sort -u`
	)
	vm.PlugKeyboard()
	s.AwaitRun(vm, "it has a LED", `led=$(realpath -e /sys/class/leds/*::capslock) &&
		mount -t tmpfs leds /sys/class/leds && ln -s $led /sys/class/leds/ACT && `+trigger, "[kbd-capslock]")
	for _, end := range []string{"true", "systemctl restart prole-firstboot", "systemctl kill -s9 prole-firstboot"} {
		for range 2 {
			wantContains(t, "identify", me.run(0, "identify", "pi3"), "blinks its LED ACT")
		}
		wantContains(t, "the LED", s.Run(vm, trigger+"; "+seen+"; "+end), "[none]\n0\n1")
		s.AwaitRun(vm, "the trigger is back after "+end, trigger, "[kbd-capslock]")
		s.AwaitJoined(vm.Addr)
	}
}
