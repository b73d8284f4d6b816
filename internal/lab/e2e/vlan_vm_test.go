//go:build linux && e2e && vm

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// The machine's port leads to the scene's LAN under every tag that it carries, so the server is always in reach.
func TestHostsVLAN(t *testing.T) {
	t.Parallel()
	managers := []netconf.Manager{netconf.Connman, netconf.NetworkManager, netconf.Dhcpcd, netconf.Networkd}
	for _, manager := range managers {
		t.Run(string(manager), func(t *testing.T) {
			onOneCore(t)
			s := newVMScene(t, "network: {vlan: 20}")
			s.Timeout = 6 * time.Minute
			vm := s.VM(lab.VMConfig{
				Name: "agent", Image: s.Build("x86", config.RoleAgent, "--base", s.Base(manager)),
				CardBus: lab.Virtio, NoTools: true, MemoryMiB: 1024,
			})
			// The cable is in the second of two ports.
			vm.LinkDown()
			vm.NIC = vm.AddNIC(s.LAN)
			port := vm.Trunk(20)
			vm.PowerOn()
			startServer(s)
			name := s.AwaitJoined(vm.Addr).Name
			wantVLAN(t, s, vm, 20)
			apply := func(settings string) {
				t.Helper()
				s.Configure(settings)
				s.Say("%s\n%s", settings, output(s, "apply", name, "--yes", "--timeout", "4m"))
			}
			wantSettled := func() {
				t.Helper()
				if out := output(s, "apply", name, "--dry-run"); !strings.HasSuffix(out, "nothing to change") {
					t.Errorf("the machine differs from its own config:\n%s", out)
				}
			}
			wantSettled()

			s.Say("a VLAN that the port does not carry")
			port.Carry(20, 21, lab.Untagged)
			s.Configure("network: {vlan: 30}")
			wantRefusal(t, s, "it has undone the change", "apply", name, "--yes", "--timeout", "1m")
			s.AwaitStatus(vm.Addr, "has undone it", func(m protocol.Status) bool {
				return m.State == protocol.StateJoined && warns(m, reason.ChangeUndone)
			})
			wantContains(t, "its journal", s.Run(vm, "journalctl -o cat -u prole-firstboot"), "network.vlan is 30")
			wantVLAN(t, s, vm, 20)

			// The VLAN is now another machine's alone.
			apply("nodes: [{match: other, network: {vlan: 20}}]")
			wantVLAN(t, s, vm, lab.Untagged)
			const ours = "grep -rlis -e vlan2 -e 'prole-image: VLAN' -e prole-port " +
				"/etc/connman /etc/NetworkManager /etc/dhcpcd.conf /etc/systemd/network; true"
			if left := s.Run(vm, ours); left != "" {
				t.Errorf("these files keep the VLAN:\n%s", left)
			}

			static := s.LAN.Nth(5)
			apply(fmt.Sprintf("nodes: [{match: %q, network: {vlan: 21}, address: %s/24, gateway: %s}]",
				vm.MAC, static, s.LAN.Addr))
			vm.SetAddr(static)
			s.LAN.Lease(vm.MAC, s.LAN.Nth(6))
			port.Carry(21)
			wantVLAN(t, s, vm, 21)
			wantSettled()
			s.Reboot(vm)
			s.AwaitJoined(static)
			wantVLAN(t, s, vm, 21)
			wantHealthySystem(t, s, vm)
		})
	}
}

// wantVLAN checks that one link has the machine's only address, its default route and flannel.
func wantVLAN(t *testing.T, s *scenario.Scene, vm *lab.VM, tag int) {
	t.Helper()
	link := s.Run(vm, "cd /sys/class/net; ls -d en* | sort -V | tail -n1")
	vlans := s.Run(vm, "ip -d -o link show type vlan")
	if tag != lab.Untagged {
		wantContains(t, "the VLANs", vlans, fmt.Sprintf("vlan%d@%s:", tag, link), fmt.Sprintf("802.1Q id %d ", tag))
		link = fmt.Sprint("vlan", tag)
	}
	if strings.Count(vlans, "802.1Q") != min(tag, 1) {
		t.Errorf("with the tag %d, the VLAN links are:\n%s", tag, vlans)
	}
	addresses := s.Run(vm, "ip -o -4 address | awk '$2 != \"lo\" {print $2, $4}'")
	if want := fmt.Sprintf("%s %s/24", link, vm.Addr); addresses != want {
		t.Errorf("the addresses are %q, want %q", addresses, want)
	}
	wantContains(t, "the default route", s.Run(vm, "ip route get 203.0.113.1"),
		fmt.Sprintf("via %s dev %s ", s.LAN.Addr, link))
	wantContains(t, "k3s's config", s.Run(vm, "cat /etc/rancher/k3s/config.yaml"), "flannel-iface: "+link)
}
