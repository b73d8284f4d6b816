package netconf

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

const dumpKeyFile = `
import json, sys
from gi.repository import GLib
f = GLib.KeyFile()
f.load_from_bytes(GLib.Bytes(sys.stdin.buffer.read()), GLib.KeyFileFlags.NONE)
print(json.dumps({g + "." + k: f.get_string(g, k) for g in f.get_groups()[0] for k in f.get_keys(g)[0]}))
`

// glib reads a file with the parser that connman and NetworkManager use, into "group.key" and value.
func glib(t *testing.T, tree fstest.MapFS, path string) map[string]string {
	t.Helper()
	cmd := exec.Command(labtest.Tool(t, "/usr/bin/python3"), "-c", dumpKeyFile)
	cmd.Stdin = strings.NewReader(text(t, tree, path))
	out, err := cmd.CombinedOutput()
	if strings.Contains(string(out), "No module named 'gi'") {
		labtest.Lacking(t, "python3-gi")
	}
	var values map[string]string
	if err != nil || json.Unmarshal(out, &values) != nil {
		t.Fatalf("GLib refuses %s: %v\n%s", path, err, out)
	}
	return values
}

func has(t *testing.T, values map[string]string, want ...string) {
	t.Helper()
	for _, setting := range want {
		if key, value, _ := strings.Cut(setting, "="); values[key] != value {
			t.Errorf("%s is %q, want %q", key, values[key], value)
		}
	}
}

func TestConnmanBlacklist(t *testing.T) {
	for name, c := range map[string]struct {
		conf     string
		own      []string
		warnings int
	}{
		"missing":      {},
		"connman 1.41": {},
		"connman 1.44": {},
		"edited": {"\ufeff[General]\r\nNetworkInterfaceBlacklist=old\r\n[Other]\r\n[General]\r\n" +
			" NetworkInterfaceBlacklist = wg,,veth, \r\nAllowHostnameUpdates=true", []string{"wg", "veth"}, 0},
		"glob": {"[General]\nNetworkInterfaceBlacklist=wg*\n", []string{"wg*"}, 1},
		"unreadable": {"NetworkInterfaceBlacklist=wg\n; a remark\n[Other]\nAllowHostnameUpdates=true\n",
			[]string{"wg"}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			tree := base(Connman)
			if version, ok := strings.CutPrefix(name, "connman "); ok {
				c.conf = stock(t, "connman/main.conf-"+version)
			}
			if c.conf != "" {
				tree[connmanConf[1:]] = file(c.conf)
			}
			tree, warnings := built(t, tree, nil)
			equal(t, len(warnings), c.warnings)
			values := glib(t, tree, connmanConf)
			has(t, values, "General.AllowHostnameUpdates=false")
			list := strings.Split(values["General.NetworkInterfaceBlacklist"], ",")
			for _, want := range slices.Concat(c.own, Prefixes,
				[]string{"vmnet", "vboxnet", "virbr", "ifb", "ve-", "vb-", "zt"}) {
				equal(t, slices.Contains(list, want), true)
			}
			for _, name := range []string{"eth0", "end0", "enp1s0", "wlan0", "usb0", "old"} {
				covers := func(p string) bool { return strings.HasPrefix(name, strings.TrimSpace(p)) }
				equal(t, slices.ContainsFunc(list, covers), false)
				equal(t, IsClusterInterface(name), false)
			}
			for line := range strings.Lines(c.conf) {
				equal(t, line[0] != '#' || strings.Contains(text(t, tree, connmanConf), line), true)
			}
		})
	}
}

func TestConnmanServices(t *testing.T) {
	tree, _ := built(t, base(Connman), awkward)
	has(t, glib(t, tree, connmanSettings), "WiFi.Enable=true", "global.OfflineMode=false")
	has(t, glib(t, booted(t, tree, someAddress, awkward), connmanStatic),
		"service_prolestatic.Type=ethernet", "service_prolestatic.MAC=dc:a6:32:01:02:03",
		"service_prolestatic.IPv4=192.0.2.10/24/192.0.2.1", "service_prolestatic.Nameservers=192.0.2.1")
	s := someAddress
	s.Wireless, s.Gateway = true, netip.Addr{}
	equal(t, glib(t, booted(t, tree, s, awkward), connmanWiFi), map[string]string{
		"service_prolewifi.Type": "wifi", "service_prolewifi.SSID": hex.EncodeToString([]byte(awkward[0].SSID)),
		"service_prolewifi.Hidden":   "true",
		"service_prolewifi.Security": "psk", "service_prolewifi.Passphrase": psk(awkward[0]),
		"service_prolewifi.IPv4": "192.0.2.10/24",
	})
}

// WPA3 needs the password, which connman cannot get back from a key.
func TestConnmanHasThePassword(t *testing.T) {
	for _, password := range []config.Secret{` "a b",$x\s\ #;é= `, config.Secret(psk(awkward[0]))} {
		tree, _ := built(t, base(Connman), config.WiFiList{{SSID: "home", Password: password, Country: "GB"}})
		has(t, glib(t, tree, connmanWiFi), "service_prolewifi.Passphrase="+string(password))
		equal(t, tree[connmanWiFi[1:]].Mode, 0o600)
	}
	latin1 := config.WiFi{SSID: "home", Password: "caf\xe9 au lait"}
	equal(t, connmanPassphrase(latin1), psk(latin1))
}

func TestNetworkManagerProfiles(t *testing.T) {
	tree := base(NetworkManager)
	tree[nmState[1:]] = file("[main]\nWirelessEnabled=false\nWWANEnabled=false\n")
	tree, _ = built(t, tree, config.WiFiList{{SSID: "a;\n", Country: "GB"}})
	has(t, glib(t, tree, nmState), "main.WirelessEnabled=true", "main.WWANEnabled=false")
	has(t, glib(t, tree, nmWiFi.path()), "wifi.ssid=97;59;10;", "wifi.powersave=2", "wifi-security.key-mgmt=",
		"ipv4.method=auto")
	unmanaged := glib(t, tree, nmConf)["keyfile.unmanaged-devices+"]
	equal(t, strings.HasPrefix(unmanaged, "interface-name:cni*,interface-name:flannel*,"), true)
	s := someAddress
	s.Wireless, s.DNS = true, []netip.Addr{netip.MustParseAddr("192.0.2.53"), netip.MustParseAddr("2001:db8::53")}
	has(t, glib(t, booted(t, tree, s, awkward), nmStatic.path()), "connection.type=wifi",
		"wifi.hidden=true", "wifi-security.psk="+string(awkward[0].Password),
		"ipv4.method=manual", "ipv4.address1=192.0.2.10/24,192.0.2.1", "ipv4.dns=192.0.2.53;", "ipv6.dns=2001:db8::53;")
}

func TestEveryNetworkOfAList(t *testing.T) {
	tree, _ := built(t, base(Connman), three)
	has(t, glib(t, tree, connmanWiFi), "service_prolewifi.Passphrase=correct horse",
		"service_prolewifi2.SSID=6f70656e", "service_prolewifi2.Security=none", "service_prolewifi3.Hidden=true")
	tree, _ = built(t, base(NetworkManager), three)
	uuids := map[string]bool{}
	for i, name := range []string{"prole-wifi", "prole-wifi2", "prole-wifi3"} {
		values := glib(t, tree, nmDir+"/system-connections/"+name+".nmconnection")
		has(t, values, fmt.Sprint("connection.autoconnect-priority=", 12-i),
			"wifi-security.psk="+string(three[i].Password))
		uuids[values["connection.uuid"]] = true
	}
	equal(t, len(uuids), 3)

	// wpa_supplicant reads its file before it finds that there is no such interface.
	tree, _ = built(t, base(Dhcpcd), three)
	conf := filepath.Join(t.TempDir(), "conf")
	equal(t, os.WriteFile(conf, tree[supplicantConf[1:]].Data, 0o600), nil)
	out, _ := exec.Command(labtest.Tool(t, "wpa_supplicant"), "-d", "-Dwired", "-iprole-none", "-c", conf).Output()
	const want = "Priority group 2\n   id=0 ssid='attic'\nPriority group 1\n   id=1 ssid='open'\nPriority group 0\n"
	if !strings.Contains(string(out), want) {
		t.Errorf("wpa_supplicant says:\n%s", out)
	}
}

func TestKeyAgreesWithWpaPassphrase(t *testing.T) {
	wifi := config.WiFi{SSID: awkward[0].SSID, Password: `"a b" $x %s \ #;`}
	out, err := exec.Command(labtest.Tool(t, "wpa_passphrase"), wifi.SSID, string(wifi.Password)).Output()
	tree, _ := built(t, base(Dhcpcd), config.WiFiList{wifi})
	want := "\tpsk=" + psk(wifi) + "\n"
	if err != nil || !strings.Contains(string(out), want) ||
		!strings.Contains(text(t, tree, supplicantConf), fmt.Sprintf("\tssid=%x\n", wifi.SSID)) {
		t.Errorf("%v\n%s\nwant %s", err, out, want)
	}
}

// networkd gives an interface the first file by name that matches it.
func TestOrderAroundNetplan(t *testing.T) {
	root := t.TempDir()
	debian := stock(t, "debian-13-cloud/nocloud-netplan-90-default.yaml")
	own := fstest.MapFS{"etc/netplan/90-default.yaml": file(debian)}
	if err := os.CopyFS(root, own); err != nil {
		t.Fatal(err)
	}
	out, err := exec.Command(labtest.Tool(t, "netplan"), "generate", "--root-dir", root).CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	generated := draft.Glob(os.DirFS(root).(plan.Tree), "/run/systemd/network/*.network")
	equal(t, len(generated), 2)
	for _, path := range generated {
		names := []string{networkdUnmanaged, networkdStatic, path, networkdWired}
		byName := func(a, b string) int { return strings.Compare(filepath.Base(a), filepath.Base(b)) }
		equal(t, slices.IsSortedFunc(names, byName), true)
	}
}
