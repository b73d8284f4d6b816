//go:build linux

package network

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func put(t *testing.T, path, text string) {
	t.Helper()
	if _, err := atomicfile.Write(path, []byte(text+"\n"), 0o644); err != nil {
		t.Fatal(err)
	}
}

func TestWiredFirst(t *testing.T) {
	for kind, want := range map[string]string{"": "usb0", "wired": "usb0", "wifi": "mlan0"} {
		links := []Link{
			{Name: "eth0", Addr: netip.MustParsePrefix("169.254.1.1/16")},
			{Name: "mlan0", Wireless: true, Addr: netip.MustParsePrefix("192.0.2.5/24")},
			{Name: "usb0", Addr: netip.MustParsePrefix("192.0.2.6/24")},
		}
		rank(links)
		link, err := choose(links, kind, netip.Addr{}, true)
		equal(t, err, nil)
		equal(t, link.Name, want)
	}
}

func TestHardwareLinks(t *testing.T) {
	root := t.TempDir()
	for i, l := range []struct{ name, device, kind, assigned, uevent string }{
		{"wlan0", "platform/a.mmc", "1", "0", "DEVTYPE=wlan"},
		{"eth0", "pci0/usb1/1-1", "1", "1", ""},
		{"eth1", "platform/b.ethernet", "1", "0", ""},
		{"cni0", "", "1", "3", "DEVTYPE=bridge"},
		{"can0", "platform/c.can", "280", "0", ""},
	} {
		for file, text := range map[string]string{
			"type": l.kind, "addr_assign_type": l.assigned, "uevent": l.uevent,
			"ifindex": fmt.Sprint(i), "address": fmt.Sprintf("dc:a6:32:00:00:%02x", i),
		} {
			put(t, linkFile(root, l.name, file), text)
		}
		if device := filepath.Join(root, "sys/devices", l.device); l.device != "" {
			equal(t, errors.Join(os.MkdirAll(device, 0o755), os.Symlink(device, linkFile(root, l.name, "device"))), nil)
		}
	}
	links, err := HardwareLinks(root)
	equal(t, err, nil)
	var got []string
	for _, l := range links {
		got = append(got, fmt.Sprintf("%s %d %s %t", l.Name, l.Index, l.MAC, l.Wireless))
	}
	equal(t, got, []string{"eth1 2 dc:a6:32:00:00:02 false", "eth0 1  false", "wlan0 0 dc:a6:32:00:00:00 true"})

	for _, c := range []struct{ kind, match, want string }{
		{"", "abcd1234", "eth1"}, {"", "dc:a6:32:00:00:00", "wlan0"}, {"wifi", "dc:a6:32:00:00:02", "wlan0"},
		{"eth0", "abcd1234", "eth0"}, {"eth9", "abcd1234", ""},
	} {
		node := config.Node{Match: c.match, Address: "192.0.2.5/24"}
		link, err := StaticLink(links, config.Network{Interface: c.kind}, node)
		equal(t, link.Name, c.want)
		equal(t, reason.Is(err, reason.InterfaceMissing), c.want == "")
	}
	// A VLAN goes on a wired interface, even where the machine is known by its radio.
	for _, match := range []string{"dc:a6:32:00:00:00", "abcd1234"} {
		link, err := StaticLink(links, config.Network{VLAN: 20}, config.Node{Match: match, Address: "192.0.2.5/24"})
		equal(t, err, nil)
		equal(t, link.Name+" on "+link.Port, "vlan20 on eth1")
	}
}

func TestUnblockWiFi(t *testing.T) {
	root := t.TempDir()
	for _, kind := range []string{"wlan", "bluetooth"} {
		put(t, filepath.Join(root, "sys/class/rfkill", kind, "type"), kind)
		put(t, filepath.Join(root, "sys/class/rfkill", kind, "soft"), "1")
	}
	equal(t, UnblockWiFi(root), nil)
	equal(t, readText(filepath.Join(root, "sys/class/rfkill/wlan/soft")), "0")
	equal(t, readText(filepath.Join(root, "sys/class/rfkill/bluetooth/soft")), "1")
}

func TestApplyStatic(t *testing.T) {
	for manager, file := range map[netconf.Manager]string{
		netconf.Connman:        "var/lib/connman/prolestatic.config",
		netconf.NetworkManager: "etc/NetworkManager/system-connections/prole-static.nmconnection",
		netconf.Dhcpcd:         "etc/dhcpcd.conf",
		netconf.Networkd:       "etc/systemd/network/01-prole-static.network",
	} {
		t.Run(string(manager), func(t *testing.T) {
			root := t.TempDir()
			put(t, linkFile(root, "eth0", "address"), "02:00:00:00:00:01")
			step := func(address string, failure error, wantRun bool) {
				t.Helper()
				ran := false
				err := ApplyStatic(t.Context(), root, func(context.Context, string, ...string) ([]byte, error) {
					ran = true
					return nil, failure
				}, manager, Link{Name: "eth0"}, config.Node{Address: address}, nil)
				if ran != wantRun || !errors.Is(err, failure) {
					t.Errorf("%q: ran %v, error %v", address, ran, err)
				}
				text := readText(filepath.Join(root, file))
				equal(t, strings.Count(text, "192.0.2."), min(len(address), 1))
				equal(t, strings.Contains(text, address), true)
			}
			step("", nil, false)
			step("192.0.2.10/24", errors.New("not running yet"), true)
			step("192.0.2.10/24", nil, true)
			step("192.0.2.10/24", nil, false)
			step("192.0.2.11/24", nil, true)
			step("", nil, true)
			step("", nil, false)
		})
	}
}
