//go:build linux && e2e && vm

package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestStorageClockAndCgroups(t *testing.T) {
	onOneCore(t)
	// There is no router, and an image's time is long past.
	l := lab.New(t)
	s := scenario.On(t, l, l.LAN(lab.LANConfig{DHCP: true}), "")
	s.BuildEnv = []string{"SOURCE_DATE_EPOCH=1"}
	vm := s.Boot(lab.VMConfig{
		Name: "agent", Image: s.Build("x86", config.RoleAgent), CardBus: lab.Virtio, NoTools: true,
		Clock: time.Unix(0, 0),
	})
	s.Server()
	s.AwaitJoined(vm.Addr)
	wantContains(t, "the kernel's log", s.Run(vm, "dmesg | grep 'setting system clock'"), "1970-01-01")
	seconds, _ := strconv.ParseInt(s.Run(vm, "date +%s"), 10, 64)
	if time.Since(time.Unix(seconds, 0)).Abs() > time.Minute {
		t.Errorf("the guest's time is %v", time.Unix(seconds, 0))
	}
	wantContains(t, "the last-resort route", s.Run(vm, "ip route show default"), "default")

	// A Pi's firmware disables the controller, and the flags overrule that. This kernel has no
	// such flags, so the test plays that part: the argument is gone from the second boot on.
	const lose = `sed -i 's/cgroup_memory=1 cgroup_enable=memory/cgroup_disable=memory/' /boot/grub/grub.cfg`
	s.Must(vm.Put("/etc/systemd/system/prole-firstboot.service.d/lab.conf",
		[]byte("[Service]\nExecStartPre=sed -i s/cgroup_disable=memory// /boot/grub/grub.cfg\n"), 0o644))
	s.Run(vm, lose)
	s.Reboot(vm)
	s.AwaitJoined(vm.Addr)
	wantHealthySystem(t, s, vm)
	if vm.Boots() != 3 {
		t.Errorf("lost flags caused %d reboots", vm.Boots()-2)
	}

	s.Say("now the reboot does not help")
	s.Run(vm, "rm /etc/systemd/system/prole-firstboot.service.d/lab.conf; "+lose)
	s.Reboot(vm)
	s.Must(vm.WaitBoot(5, scenario.Timeout))
	blocked := s.AwaitBlocked(vm.Addr, reason.CgroupsMissing)
	if vm.Boots() != 5 || strings.Contains(blocked.Reason.Message, "reboots") {
		t.Errorf("in boot %d the status is %s", vm.Boots(), blocked)
	}
}

func TestStorageConfiguredLinkWins(t *testing.T) {
	onOneCore(t)
	// Every manager prefers the cable, so choosing the radio is the harder case.
	s := newVMScene(t, "network: {interface: wifi}\nwifi: {ssid: attic, password: secret-words, country: GB}")
	base := s.Base(netconf.Networkd, scenario.AccessPoint("attic", "secret-words", false)...)
	vm := s.VM(lab.VMConfig{
		Name: "agent", Image: s.Build("x86", config.RoleAgent, "--base", base), CardBus: lab.Virtio, NoTools: true,
	})
	vm.AddNIC(s.LAN)
	radio := s.LAN.Nth(5)
	s.LAN.Lease(scenario.RadioMAC, radio)
	vm.PowerOn()
	s.Server()

	name := s.AwaitJoined(radio).Name
	s.AwaitRun(vm, "the manager has a default route on each link", "ip route show default proto dhcp | wc -l", "2")
	s.AwaitRun(vm, "the radio carries the route", "ip route get 203.0.113.1", "dev wlan0")
	wantContains(t, "k3s's config", s.Run(vm, "cat /etc/rancher/k3s/config.yaml"), "flannel-iface: wlan0",
		fmt.Sprint("node-ip: ", radio))
	s.AwaitKubectl("the Node has the radio's address", radio.String(), "get", "node", name,
		"-o", `jsonpath={.status.addresses[?(@.type=="InternalIP")].address}`)
	wantContains(t, "power saving", s.Run(vm, "iw dev wlan0 get power_save"), "off")
}
