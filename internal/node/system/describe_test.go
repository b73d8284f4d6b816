//go:build linux

package system

import (
	"reflect"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func TestDescribeAPi(t *testing.T) {
	const wired, radio, link = "00:00:5e:00:53:01", "00:00:5e:00:53:02", "/sys/class/net/wlan0/"
	m := machineWith(t, wired, link+"address", radio, link+"type", "1", link+"device", "", link+"wireless", "",
		"/proc/device-tree/model", "Raspberry Pi 4 Model B Rev 1.4\x00", serialFiles[0], "10000000abcdef01\x00",
		"/usr/lib/os-release", "NAME=Debian\nPRETTY_NAME=\"Debian GNU/Linux 13 (trixie)\"\n",
		"/proc/sys/kernel/osrelease", "6.12.47+rpt-rpi-v8\n", "/proc/uptime", "93784.52 371002.11\n")
	want := protocol.System{
		Model: "Raspberry Pi 4 Model B Rev 1.4", Serial: "10000000abcdef01", MAC: radio,
		IDs: []string{wired, radio, "10000000abcdef01"},
		OS:  "Debian GNU/Linux 13 (trixie)", Kernel: "6.12.47+rpt-rpi-v8", UptimeSeconds: 93784,
	}
	if got := Describe(m.host, "wlan0"); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
	if got := Describe(m.host, "eth0.20").MAC; got != wired {
		t.Errorf("on a link that is no hardware, the MAC is %s", got)
	}
}

func TestDescribeAPC(t *testing.T) {
	const unset = "To Be Filled By O.E.M."
	fields := []string{
		"sys_vendor", "product_name", "product_version", "product_serial", "board_vendor", "board_name", "board_serial",
	}
	for _, tc := range []struct {
		dmi           []string
		model, serial string
	}{
		{[]string{"Dell Inc.", "OptiPlex 3050", "", "7XK2BN2"}, "Dell Inc. OptiPlex 3050", "7XK2BN2"},
		{[]string{"HP", "HP EliteDesk 800 G3", "", "8CG8123XYZ"}, "HP EliteDesk 800 G3", "8CG8123XYZ"},
		{[]string{"LENOVO", "10MR0004US", "ThinkCentre M710q", "MJ06ABCD"}, "LENOVO ThinkCentre M710q", "MJ06ABCD"},
		{[]string{unset, unset, unset, unset, "ASRock", "N100DC-ITX", "M80-F100"}, "ASRock N100DC-ITX", "M80-F100"},
		{[]string{"System manufacturer", "System Product Name", "", "System Serial Number", "ASUS", "PRIME B450M",
			"Default string"}, "ASUS PRIME B450M", ""},
		{[]string{"AZW", "MINI S", "", "Type1 - 123456789", "", "", "Type2 - Board Serial Number"}, "AZW MINI S", ""},
		{[]string{"", "", "", "0000000000", "", "", "\xff\xff\xff\xff"}, "", ""},
		{[]string{"", "", "", "XXXXXXXX", "", "", "                "}, "", ""},
		{[]string{"", "", "", "Not Available", "", "", "123456789012"}, "", ""},
	} {
		files := []string{dmiDir + "product_uuid", sharedUUID}
		for i, value := range tc.dmi {
			files = append(files, dmiDir+fields[i], value+"\n")
		}
		got := Describe(machineWith(t, "00:00:5e:00:53:01", files...).host, "")
		if got.Model != tc.model || got.Serial != tc.serial {
			t.Errorf("%q gives the model %q and the serial number %q", tc.dmi, got.Model, got.Serial)
		}
	}
}
