package netconf

import (
	"crypto/pbkdf2"
	"crypto/sha1"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/config"
)

const (
	// Later options win, and Raspberry Pi OS blocks the radio in rfkill_default.conf.
	radioOptions   = "/etc/modprobe.d/zz-prole-wifi.conf"
	supplicantConf = "/etc/wpa_supplicant/prole.conf"
	supplicantUnit = "/etc/systemd/system/prole-wifi@.service"
	supplicantRule = "/etc/udev/rules.d/90-prole-wifi.rules"
)

// psk returns the WPA2 key in hex, in which no character can mean anything to a parser.
func psk(wifi config.WiFi) string {
	password := string(wifi.Password)
	if key, err := hex.DecodeString(password); err == nil && len(key) == 32 {
		return strings.ToLower(password)
	}
	key, err := pbkdf2.Key(sha1.New, password, []byte(wifi.SSID), 4096, 32)
	if err != nil {
		panic(err) // only in FIPS-only mode, which this program is not built for
	}
	return hex.EncodeToString(key)
}

// preference is higher for a network that is earlier in the list, and 0 for the last.
func preference(wifi config.WiFiList, i int) int { return len(wifi) - 1 - i }

// numbered tells apart the names that the networks of a list get.
func numbered(name string, i int) string {
	if i == 0 {
		return name
	}
	return fmt.Sprint(name, i+1)
}

// radio does the part of Wi-Fi that is not the manager's.
func (p *planner) radio(active Manager, wifi config.WiFiList) {
	if wifi != nil && (active == Dhcpcd || active == Networkd) {
		p.supplicant(wifi)
	} else {
		p.drop(supplicantConf, supplicantUnit, supplicantRule)
	}
	if wifi == nil {
		p.drop(radioOptions)
		return
	}
	p.write(radioOptions, "options rfkill default_state=1\noptions cfg80211 ieee80211_regdom="+wifi[0].Country+"\n",
		"Wi-Fi country, and the radio unblocked")
	for _, saved := range draft.Glob(p.tree, "/var/lib/systemd/rfkill/*wlan") {
		p.edit(saved, "the radio unblocked", func([]string) []string { return []string{"0"} })
	}
	if !draft.Exists(p.tree, "/usr/sbin/wpa_supplicant", "/sbin/wpa_supplicant") {
		p.warn("the base has no wpa_supplicant, which Wi-Fi needs; %s", wifiAdvice)
	}
	hasFirmware := func(pattern string) bool { return len(draft.Glob(p.tree, "/lib/firmware/"+pattern)) > 0 }
	if !slices.ContainsFunc(radioFirmware, hasFirmware) {
		p.warn("the base has no firmware for any Wi-Fi radio in /lib/firmware; %s", wifiAdvice)
	}
}

// wifiAdvice does not offer packages alone, since they are fetched over the network.
const wifiAdvice = "use a base that has it, such as --base debian, or name it in packages and boot once with a cable"

// radioFirmware matches what the common makers' radios load.
var radioFirmware = []string{
	"brcm/brcmfmac*", "cypress/*", "iwlwifi-*", "intel/iwlwifi/*", "rtlwifi/*", "rtw8*/*", "ath*/*", "mediatek/*",
	"mt7*",
}

const supplicantService = `[Unit]
Description=Wi-Fi on %i
BindsTo=sys-subsystem-net-devices-%i.device
After=sys-subsystem-net-devices-%i.device
Before=network.target
Wants=network.target

[Service]
ExecStart=/sbin/wpa_supplicant -c ` + supplicantConf + ` -i %i
Restart=always
RestartSec=5
`

// supplicant associates for the managers that do not. The interface's name is
// not known until boot, so udev starts the unit.
func (p *planner) supplicant(wifi config.WiFiList) {
	text := "ctrl_interface=/run/wpa_supplicant\ncountry=" + wifi[0].Country + "\n"
	for i, network := range wifi {
		settings := "key_mgmt=NONE"
		if network.Password != "" {
			settings = "key_mgmt=WPA-PSK WPA-PSK-SHA256\n\tieee80211w=1\n\tpsk=" + psk(network)
		}
		if network.Hidden {
			settings += "\n\tscan_ssid=1"
		}
		if rank := preference(wifi, i); rank > 0 {
			settings += fmt.Sprintf("\n\tpriority=%d", rank)
		}
		text += fmt.Sprintf("\nnetwork={\n\tssid=%x\n\t%s\n}\n", network.SSID, settings)
	}
	p.writeSecret(supplicantConf, text, "Wi-Fi network")
	p.write(supplicantUnit, supplicantService, "wpa_supplicant")
	rule := `ACTION!="remove", SUBSYSTEM=="net", ENV{DEVTYPE}=="wlan", `
	for _, prefix := range p.network.Ignore {
		rule += `KERNEL!="` + prefix + `*", `
	}
	p.write(supplicantRule, rule+`TAG+="systemd", ENV{SYSTEMD_WANTS}+="prole-wifi@$name.service"`+"\n",
		"start wpa_supplicant on each radio")
}
