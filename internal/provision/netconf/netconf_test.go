package netconf

import (
	"io/fs"
	"maps"
	"net"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/textblock"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// awkward has every character that means something to one of the formats.
var awkward = config.WiFiList{{SSID: " a\"'\n[x]\nk=$v %h;\\é# ", Password: "p\"\n}\nnetwork={ $x %s\\ ",
	Country: "NO", Hidden: true}}

var three = config.WiFiList{
	{SSID: "attic", Password: "correct horse", Country: "GB"}, {SSID: "open", Country: "GB"}, awkward[0],
}

var someAddress = StaticAddress{
	Interface: "eth0", MAC: net.HardwareAddr{0xdc, 0xa6, 0x32, 1, 2, 3},
	Address: netip.MustParsePrefix("192.0.2.10/24"), Gateway: netip.MustParseAddr("192.0.2.1"),
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %#v\nwant %#v", got, want)
	}
}

func file(text string) *fstest.MapFile { return &fstest.MapFile{Data: []byte(text), Mode: 0o644} }

func symlink(target string) *fstest.MapFile {
	return &fstest.MapFile{Data: []byte(target), Mode: fs.ModeSymlink}
}

// base has all four managers installed, and the given ones enabled.
func base(enable ...Manager) fstest.MapFS {
	tree := fstest.MapFS{"usr/sbin/wpa_supplicant": file(""), "lib/firmware/rtw88/fw.bin": file("")}
	for _, m := range append(managers[:], "systemd-resolved") {
		tree["usr/lib/systemd/system/"+m.unit()] = file("")
	}
	for _, m := range append(enable, "systemd-resolved") {
		tree["etc/systemd/system/multi-user.target.wants/"+m.unit()] = symlink("/usr/lib/systemd/system/" + m.unit())
	}
	return tree
}

func applied(tree fstest.MapFS, changes []plan.Change) fstest.MapFS {
	tree = maps.Clone(tree)
	for _, c := range changes {
		switch c.Op {
		case plan.OpRemove:
			delete(tree, c.Path[1:])
		case plan.OpSymlink:
			tree[c.Path[1:]] = symlink(c.Target)
		default:
			tree[c.Path[1:]] = &fstest.MapFile{Data: c.Data, Mode: c.Mode}
		}
	}
	return tree
}

func built(t *testing.T, tree fstest.MapFS, wifi config.WiFiList) (fstest.MapFS, []string) {
	t.Helper()
	changes, warnings, err := Plan(tree, Detect(tree), config.Network{Ignore: []string{"zt"}}, wifi)
	if err != nil {
		t.Fatal(err)
	}
	return applied(tree, changes), warnings
}

func booted(t *testing.T, tree fstest.MapFS, s StaticAddress, wifi config.WiFiList) fstest.MapFS {
	t.Helper()
	changes, commands, err := Static(tree, Detect(tree), s, wifi)
	if err != nil || len(commands) == 0 {
		t.Fatal(commands, err)
	}
	return applied(tree, changes)
}

func text(t *testing.T, tree fstest.MapFS, path string) string {
	t.Helper()
	data, err := tree.ReadFile(path[1:])
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func stock(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile(labtest.Shared(t, "testdata/stock-files/"+name))
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestDetect(t *testing.T) {
	for _, m := range managers {
		equal(t, Detect(base(m)), m)
	}
	equal(t, Detect(base()), None)
	equal(t, Detect(base(Networkd, NetworkManager)), NetworkManager)

	tree := base(Connman, NetworkManager, Dhcpcd)
	tree["etc/systemd/system/connman.service"] = symlink("/dev/null")
	delete(tree, "usr/lib/systemd/system/NetworkManager.service")
	equal(t, Detect(tree), Dhcpcd)
}

func TestNetplanBaseGetsNetworkd(t *testing.T) {
	tree := base()
	tree["usr/sbin/netplan"] = file("")
	equal(t, Detect(tree), Networkd)
	tree, _ = built(t, tree, nil)
	equal(t, enabledManagers(tree), []Manager{Networkd})
}

func TestRepeatsAndUndoes(t *testing.T) {
	for _, m := range managers {
		t.Run(string(m), func(t *testing.T) {
			once, warnings := built(t, base(m), awkward)
			equal(t, warnings, nil)
			twice, _ := built(t, once, awkward)
			equal(t, twice, once)
			for _, path := range []string{connmanConf, nmConf, dhcpcdConf, networkdUnmanaged} {
				for _, prefix := range []string{"flannel", "cali", "zt"} {
					equal(t, strings.Count(text(t, once, path), prefix) > 0, true)
				}
			}
			holders := 0
			for name, f := range once {
				// NetworkManager has the password itself, escaped, and GLib reads that back.
				if "/"+name == nmWiFi.path() {
					holders++
					equal(t, f.Mode, 0o600)
					continue
				}
				if strings.Contains(string(f.Data), psk(awkward[0])) {
					holders++
					equal(t, f.Mode, 0o600)
				}
				if strings.Contains(string(f.Data), "$v") || strings.Contains(string(f.Data), "$x") {
					t.Errorf("%s holds the user's text", name)
				}
			}
			equal(t, holders, 1)

			without, _ := built(t, once, nil)
			for name := range without {
				if strings.Contains(name, "wifi") || "/"+name == supplicantConf {
					t.Errorf("%s is left after Wi-Fi has gone from the config", name)
				}
			}

			for _, wireless := range []bool{false, true} {
				s := someAddress
				s.Wireless = wireless
				static := booted(t, once, s, awkward)
				equal(t, booted(t, static, s, awkward), static)
				equal(t, booted(t, static, StaticAddress{}, awkward), once)
			}
		})
	}
}

func TestVLANRepeatsAndUndoes(t *testing.T) {
	leased := StaticAddress{Interface: "vlan20", MAC: someAddress.MAC, VLAN: 20, Port: "eth0"}
	static := someAddress
	static.Interface, static.VLAN, static.Port = "vlan21", 21, "eth1"
	for _, m := range managers {
		plain, _ := built(t, base(m), nil)
		tagged := booted(t, plain, leased, nil)
		equal(t, reflect.DeepEqual(tagged, plain), false)
		replanned, _ := built(t, tagged, nil)
		equal(t, booted(t, replanned, leased, nil), tagged)
		moved := booted(t, tagged, static, nil)
		equal(t, moved, booted(t, plain, static, nil))
		equal(t, booted(t, moved, someAddress, nil), booted(t, plain, someAddress, nil))
		equal(t, booted(t, moved, StaticAddress{}, nil), plain)
	}
	if _, _, err := Static(base(), None, leased, nil); hint.Next(err) == "" {
		t.Errorf("with no manager: %v", err)
	}
}

func TestAShorterListLeavesNoNetworkBehind(t *testing.T) {
	wireless := someAddress
	wireless.Wireless = true
	for _, m := range managers {
		long, _ := built(t, base(m), three)
		shortened, _ := built(t, booted(t, long, wireless, three), three[:1])
		short, _ := built(t, base(m), three[:1])
		equal(t, booted(t, shortened, wireless, three[:1]), booted(t, short, wireless, three[:1]))
	}
}

func TestPSK(t *testing.T) {
	const key = "f42c6fc52df0ebef9ebb4b90b38a5f902e83fe1b135a70e23aed762e9710a12e" // IEEE 802.11's test vector
	equal(t, psk(config.WiFi{SSID: "IEEE", Password: "password"}), key)
	equal(t, psk(config.WiFi{SSID: "other", Password: config.Secret(strings.ToUpper(key))}), key)
}

func TestRadioIsUnblocked(t *testing.T) {
	tree := base(Dhcpcd)
	tree["var/lib/systemd/rfkill/platform-fe300000.mmcnr:wlan"] = file("1\n")
	tree["var/lib/systemd/rfkill/platform-soc:bluetooth"] = file("1\n")
	tree, _ = built(t, tree, awkward)
	equal(t, text(t, tree, "/var/lib/systemd/rfkill/platform-fe300000.mmcnr:wlan"), "0\n")
	equal(t, text(t, tree, "/var/lib/systemd/rfkill/platform-soc:bluetooth"), "1\n")
	equal(t, strings.Contains(text(t, tree, radioOptions), "ieee80211_regdom=NO\n"), true)
}

func TestDhcpcdKeepsTheUsersLines(t *testing.T) {
	begin := textblock.Begin("cluster interfaces")
	own := stock(t, "other/dhcpcd.conf") + begin + "\ninterface eth1\nstatic ip_address=198.51.100.2/24"
	tree := base(Dhcpcd)
	tree[dhcpcdConf[1:]] = &fstest.MapFile{Data: []byte("\ufeff" + strings.ReplaceAll(own, "\n", "\r\n")), Mode: 0o664}
	tree, _ = built(t, tree, nil)
	tree = booted(t, tree, someAddress, nil)
	before, after, found := strings.Cut(text(t, tree, dhcpcdConf), own+"\n")
	equal(t, found, true)
	equal(t, strings.Contains(before, "\ndenyinterfaces cni* flannel* veth* "), true)
	equal(t, strings.Split(after, "\n")[1:5], []string{
		"interface eth0", "static ip_address=192.0.2.10/24", "static routers=192.0.2.1",
		"static domain_name_servers=192.0.2.1",
	})
	equal(t, tree[dhcpcdConf[1:]].Mode, 0o664)
}

func TestNetworkManagerRunsWiredDHCP(t *testing.T) {
	const wirelessOnly = "/conf.d/10-globally-managed-devices.conf"
	tree, _ := built(t, base(NetworkManager), nil)
	equal(t, draft.Exists(tree, nmWired.path(), nmDir+wirelessOnly), false)
	tree["usr/lib/NetworkManager"+wirelessOnly] = file("[keyfile]\nunmanaged-devices=*,except:type:wifi\n")
	tree["etc/NetworkManager/NetworkManager.conf"] = file("[main]\nno-auto-default=*\n")
	tree, _ = built(t, tree, nil)
	equal(t, draft.Exists(tree, nmWired.path()) && draft.Exists(tree, nmDir+wirelessOnly), true)
}

func TestWarningsAndRefusals(t *testing.T) {
	bare := base(Connman, Dhcpcd)
	delete(bare, "usr/sbin/wpa_supplicant")
	delete(bare, "lib/firmware/rtw88/fw.bin")
	_, warnings := built(t, bare, awkward)
	for _, want := range []string{"no wpa_supplicant", "no firmware", "both connman and dhcpcd"} {
		if !slices.ContainsFunc(warnings, func(w string) bool { return strings.Contains(w, want) }) {
			t.Errorf("%q lacks %q", warnings, want)
		}
	}
	_, warnings = built(t, base(), nil)
	equal(t, len(warnings), 1)

	bare[connmanConf[1:]] = file("[General]\x00\n")
	_, _, notText := Plan(bare, Connman, config.Network{}, nil)
	_, _, noWiFi := Plan(base(), None, config.Network{}, awkward)
	_, _, noStatic := Static(base(), None, someAddress, nil)
	for i, err := range []error{notText, noWiFi, noStatic} {
		if hint.Next(err) == "" {
			t.Errorf("case %d: got %v, want an error with a next step", i, err)
		}
	}
}

func TestASettingsFileInUTF16IsReadAsText(t *testing.T) {
	planned := func(content string) string {
		changes, _, err := Plan(fstest.MapFS{dhcpcdConf[1:]: file(content)}, Dhcpcd, config.Network{}, nil)
		equal(t, err, nil)
		return string(changes[0].Data)
	}
	equal(t, planned("\xff\xfed\x00u\x00i\x00d\x00\r\x00\n\x00"), planned("duid\n"))
}
