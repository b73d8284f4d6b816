//go:build linux

package scenario

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/image/base"
	"github.com/prole-image/prole-image/internal/image/debian"
	"github.com/prole-image/prole-image/internal/image/disk"
	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/provision/account"
	"github.com/prole-image/prole-image/internal/provision/distro"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

const unitDir = "/etc/systemd/system/"

var (
	extraPackages = []string{
		"network-manager", "dhcpcd", "systemd-resolved", "cloud-init", "netplan.io", "hostapd", "iw", "lvm2",
	}
	// managerUnits has each manager's own unit first.
	managerUnits = map[netconf.Manager][]string{
		netconf.Connman:        {"connman.service", "connman-wait-online.service"},
		netconf.NetworkManager: {"NetworkManager.service", "NetworkManager-wait-online.service"},
		netconf.Dhcpcd:         {"dhcpcd.service"},
		netconf.Networkd: {
			"systemd-networkd.service", "systemd-networkd.socket", "systemd-networkd-wait-online.service",
			"systemd-resolved.service",
		},
	}
	resolvers = map[netconf.Manager]string{
		netconf.Connman:        "/run/connman/resolv.conf",
		netconf.NetworkManager: "/run/NetworkManager/resolv.conf",
		netconf.Networkd:       "/run/systemd/resolve/stub-resolv.conf",
	}
)

// Mask keeps a unit of a Base from running.
func Mask(unit string) plan.Change { return plan.Symlink(unitDir+unit, "/dev/null", "") }

func enable(unit, dir string) plan.Change {
	return plan.Symlink(unitDir+"multi-user.target.wants/"+unit, dir+unit, "")
}

// WithCloudInit lets a Base's cloud-init run.
var WithCloudInit = plan.Remove("/etc/cloud/cloud-init.disabled", "")

// Base returns an x86 Debian image for --base in which one network manager
// runs. It has all four installed, so that one cached system serves every scenario.
func (s *Scene) Base(manager netconf.Manager, more ...plan.Change) string {
	s.T.Helper()
	changes := []plan.Change{
		Mask("hostapd.service"), plan.Write(WithCloudInit.Path, nil, ""), plan.Remove("/etc/resolv.conf", ""),
		enable(managerUnits[manager][0], "/usr/lib/systemd/system/"),
	}
	if file := resolvers[manager]; file != "" {
		changes = append(changes, plan.Symlink("/etc/resolv.conf", file, ""))
	} else {
		changes = append(changes, plan.Write("/etc/resolv.conf", nil, "")) // dhcpcd's unit fails without one
	}
	for other, units := range managerUnits {
		for _, unit := range units {
			if other != manager {
				changes = append(changes, Mask(unit))
			}
		}
	}
	path := filepath.Join(s.Lab.Dir(), string(manager)+"-base.img")
	s.Must(writeBase(context.Background(), path, extraPackages, func(plan.Tree) []plan.Change {
		return append(changes, more...)
	}))
	return path
}

// Unmanaged returns an x86 Debian image that has nothing of ours: only the lab's login, a host name, and more.
func (s *Scene) Unmanaged(hostname string, more ...plan.Change) string {
	s.T.Helper()
	path := filepath.Join(s.Lab.Dir(), hostname+".img")
	s.Must(writeBase(context.Background(), path, nil, func(tree plan.Tree) []plan.Change {
		user, err := account.Plan(tree, config.User{Name: lab.DefaultUser, SSHKeys: []string{s.Lab.SSHKey()}})
		s.Must(err)
		return slices.Concat(user, distro.SSH(tree, true), distro.Unattended(tree), more, []plan.Change{
			plan.Write("/etc/hostname", []byte(hostname+"\n"), ""),
			plan.Write("/etc/hosts", []byte("127.0.0.1 localhost "+hostname+"\n"), ""),
			plan.Write(unitDir+"ssh.service.d/keys.conf",
				[]byte("[Service]\nExecStartPre=\nExecStartPre=ssh-keygen -A\nTimeoutStartSec=600\n"), ""),
		})
	}))
	return path
}

func writeBase(ctx context.Context, path string, packages []string, changes func(plan.Tree) []plan.Change) (err error) {
	cache, err := download.OpenCache("")
	if err != nil {
		return err
	}
	defer cache.Close()
	cached, err := debian.Base(ctx, debian.Options{Cache: cache, Boot: boards.BootGRUB, Packages: packages})
	if err != nil {
		return err
	}
	source, err := base.Open(cached, cache)
	if err != nil {
		return err
	}
	defer source.Close()
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	if err := source.CopyTo(ctx, f); err != nil {
		return err
	}
	image, err := disk.Open(f)
	if err != nil {
		return err
	}
	return image.Apply(ctx, changes(image.Tree()), time.Now())
}

// RadioMAC is the address of the radio that AccessPoint leaves to the machine.
var RadioMAC = net.HardwareAddr{2, 0, 0, 0, 0, 0}

// accessPoint takes the machine's last wired card and one of two simulated
// radios out of its sight, and bridges them.
const accessPoint = `set -eu
modprobe mac80211_hwsim radios=2
udevadm settle
cable=$(ls /sys/class/net | grep ^en | sort -V | tail -n1)
ip netns add ap
iw phy phy1 set netns name ap
ip link set "$cable" netns ap
ip -n ap link add br0 type bridge
ip -n ap link set "$cable" master br0 up
ip -n ap link set br0 up
exec ip netns exec ap hostapd -B /etc/lab-ap.conf
`

// AccessPoint puts a WPA2 network that leads to the LAN inside a Base. It uses up the machine's last NIC.
func AccessPoint(ssid, password string, hidden bool) []plan.Change {
	settings := fmt.Sprintf("interface=wlan1\nbridge=br0\nhw_mode=g\nchannel=1\nssid2=%x\nwpa=2\n"+
		"wpa_key_mgmt=WPA-PSK\nrsn_pairwise=CCMP\nwpa_passphrase=%s\n", ssid, password)
	if hidden {
		settings += "ignore_broadcast_ssid=1\n"
	}
	return []plan.Change{
		plan.Write("/etc/lab-ap.conf", []byte(settings), ""),
		plan.Write("/etc/lab-ap.sh", []byte(accessPoint), ""),
		plan.Write(unitDir+"lab-ap.service", []byte(`[Unit]
Before=connman.service NetworkManager.service dhcpcd.service wpa_supplicant.service prole-firstboot.service
[Service]
Type=forking
ExecStart=sh /etc/lab-ap.sh
[Install]
WantedBy=multi-user.target
`), ""),
		enable("lab-ap.service", unitDir),
	}
}
