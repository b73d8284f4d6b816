//go:build linux && e2e && vm

package e2e

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Each manager gets a machine from its lease to its static address, and into the cluster.
func TestBasesEveryManager(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		manager   netconf.Manager
		machine   lab.Machine
		cloudInit bool
		// managed prints the interfaces that the manager has taken.
		managed string
	}{
		{
			netconf.Connman, lab.BIOS, false, "for s in $(connmanctl services | grep -o 'ethernet_.*'); " +
				"do connmanctl services $s | grep Interface; done",
		},
		{netconf.NetworkManager, lab.UEFI, false, "nmcli -t -f device,state device | grep -v unmanaged"},
		{netconf.Dhcpcd, lab.BIOS, false, "journalctl -o cat -u dhcpcd | grep -i -e carrier -e soliciting -e IAID"},
		{netconf.Networkd, lab.BIOS, true, "networkctl list | grep -v unmanaged"},
	} {
		t.Run(string(tc.manager), func(t *testing.T) {
			onOneCore(t)
			s := newVMScene(t, "")
			mac := net.HardwareAddr{0x52, 0x54, 0, 0xaa, 0xbb, 1}
			static := s.LAN.Nth(5)
			settings := fmt.Sprintf("timezone: Europe/Oslo\n"+
				"nodes: [{match: %q, name: fixed, address: %s/24, gateway: %s}]", mac, static, s.LAN.Addr)
			var more []plan.Change
			if tc.cloudInit {
				userData := filepath.Join(s.Lab.Dir(), "user-data")
				s.Must(os.WriteFile(userData,
					[]byte("#cloud-config\nhostname: cloudy\nruncmd: [touch /root/user-data-ran]\n"), 0o644))
				settings += "\ncloud-init: {user-data: " + userData + "}"
				more = append(more, scenario.WithCloudInit)
			}
			s.Configure(settings)
			vm := s.Boot(lab.VMConfig{
				Name: "agent", Machine: tc.machine, MAC: mac, CardBus: lab.Virtio, CardSize: 8 * lab.GiB, NoTools: true,
				Image: s.Build("x86", config.RoleAgent, "--base", s.Base(tc.manager, more...)),
			})
			leased := vm.Addr
			vm.Addr = static
			s.Server()

			s.AwaitJoined(static)
			s.AwaitReady("fixed")
			wantHealthySystem(t, s, vm)
			wantContains(t, "the system",
				s.Run(vm, "hostname; readlink /etc/localtime; ip route get 203.0.113.1; df -BG --output=size /"),
				"fixed\n", "Europe/Oslo", fmt.Sprint("via ", s.LAN.Addr), "8G")
			if addresses := s.Run(vm, "ip -4 -br address"); strings.Contains(addresses, leased.String()+"/") {
				t.Errorf("the lease is still there:\n%s", addresses)
			}
			if uefi := s.Run(vm, "ls /sys/firmware"); strings.Contains(uefi, "efi") != (tc.machine == lab.UEFI) {
				t.Errorf("the firmware has %q", uefi)
			}
			if tc.cloudInit {
				wantContains(t, "cloud-init", s.Run(vm, "cloud-init status --wait; ls /root; hostname"), "status: done",
					"user-data-ran", "fixed")
			}

			s.Run(vm, "ip link add cni0 type bridge && ip link add veth1a2b type veth peer name cali3c4d && "+
				"for i in cni0 veth1a2b cali3c4d; do ip link set $i up; done; sleep 10")
			managed := s.Run(vm, tc.managed)
			wantContains(t, "what the manager has taken", managed, "enp0s")
			for _, name := range []string{"cni0", "veth1a2b", "cali3c4d"} {
				if strings.Contains(managed, name) {
					t.Errorf("%s has taken %s:\n%s", tc.manager, name, managed)
				}
			}

			if tc.manager == netconf.Connman {
				// A kernel update ends in this.
				wantContains(t, "the regenerated grub.cfg",
					s.Run(vm, "update-grub && grep -e 'DO NOT EDIT' -e 'linux.*vmlinuz' /boot/grub/grub.cfg"),
					"DO NOT EDIT", "cgroup_memory=1 cgroup_enable=memory")
			}
		})
	}
}

func TestBasesWiFiAlone(t *testing.T) {
	t.Parallel()
	const ssid, password = `my "attic" $HOME`, `50% \n; it's #1`
	for _, manager := range []netconf.Manager{netconf.Connman, netconf.NetworkManager} {
		t.Run(string(manager), func(t *testing.T) {
			onOneCore(t)
			s := newVMScene(t, fmt.Sprintf(
				"wifi: [{ssid: elsewhere, country: NO}, {ssid: %q, password: %q, hidden: true}]", ssid, password))
			base := s.Base(manager, scenario.AccessPoint(ssid, password, true)...)
			vm := s.VM(lab.VMConfig{
				Name: "agent", Image: s.Build("x86", config.RoleAgent, "--base", base),
				CardBus: lab.Virtio, NoTools: true,
			})
			s.LAN.Lease(scenario.RadioMAC, vm.Addr)
			vm.PowerOn()
			s.Server()

			joined := s.AwaitJoined(vm.Addr)
			s.AwaitReady(joined.Name)
			links := s.Run(vm, "ip -br -4 address | cut -d' ' -f1")
			if joined.Interface != "wlan0" || links != "lo\nwlan0" {
				t.Errorf("it joined over %s, and has addresses on:\n%s", joined.Interface, links)
			}
			wantContains(t, "the radio", s.Run(vm, "iw dev wlan0 link; iw reg get; iw dev wlan0 get power_save"),
				"Connected", "country NO", "Power save: off")
		})
	}
}
