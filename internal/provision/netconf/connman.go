package netconf

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/prole-image/prole-image/internal/lib/textblock"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// connman's manual allows only letters and digits in the name of a provisioning file.
const (
	connmanConf     = "/etc/connman/main.conf"
	connmanSettings = "/var/lib/connman/settings"
	connmanWiFi     = "/var/lib/connman/prolewifi.config"
	connmanStatic   = "/var/lib/connman/prolestatic.config"
)

const general, blacklist = "General", "NetworkInterfaceBlacklist"

func (p *planner) connman(wifi config.WiFiList) {
	p.editKeyFile(connmanConf, general, "connman leaves cluster interfaces alone", func(f *keyFile) {
		*f = textblock.Without(*f, vlanWhy)
		// Setting the key discards these defaults. An empty entry would match every interface.
		defaults := []string{"vmnet", "vboxnet", "virbr", "ifb", "ve-", "vb-", "ham"}
		own := f.list(general, blacklist)
		for _, entry := range own {
			if strings.ContainsAny(entry, " *#;\"'") {
				p.warn("%s: the blacklist entry %q matches nothing, because connman takes it as a literal prefix",
					connmanConf, entry)
			}
		}
		f.set(general, blacklist, union(own, defaults, p.ignore)...)
		f.set(general, "AllowHostnameUpdates", "false")
		if wifi == nil {
			return
		}
		// Otherwise whichever connects first keeps the other from connecting.
		const always = "AlwaysConnectedTechnologies"
		f.set(general, always, union(f.list(general, always), []string{"ethernet", "wifi"})...)
		if link := p.network.Interface; link == config.InterfaceWiFi || strings.HasPrefix(link, "wl") {
			f.set(general, "PreferredTechnologies", "wifi", "ethernet")
		} else {
			f.set(general, "PreferredTechnologies", "ethernet", "wifi")
		}
	})
	if wifi == nil {
		p.drop(connmanWiFi)
		return
	}
	p.writeSecret(connmanWiFi, connmanWiFiServices(wifi, ""), "Wi-Fi network")
	p.editKeyFile(connmanSettings, "global", "connman starts with Wi-Fi on", func(f *keyFile) {
		f.set("global", "OfflineMode", "false")
		f.set("WiFi", "Enable", "true")
	})
}

// connmanWiFiServices ends each service with more. connman has no order of preference that can be set.
func connmanWiFiServices(wifi config.WiFiList, more string) (text string) {
	for i, network := range wifi {
		security := "none"
		if network.Password != "" {
			security = "psk\nPassphrase=" + connmanPassphrase(network)
		}
		text += fmt.Sprintf("[%s]\nType=wifi\nSSID=%x\nHidden=%t\nSecurity=%s\n%s",
			numbered("service_prolewifi", i), network.SSID, network.Hidden, security, more)
	}
	return text
}

// connmanPassphrase is the password itself, because on a mixed network connman offers
// WPA3, for which a derived key will not do. The key stands in for text that
// GLib or wpa_supplicant would refuse.
func connmanPassphrase(wifi config.WiFi) string {
	password := string(wifi.Password)
	if !utf8.ValidString(password) || strings.ContainsFunc(password, unicode.IsControl) {
		return psk(wifi)
	}
	return keyFileValue(password)
}

// connmanStatic puts a wireless address into the Wi-Fi file, because connman
// takes any one of two files that match a service.
func (p *planner) connmanStatic(s StaticAddress, wifi config.WiFiList) {
	var wired, wireless string
	if s.Address.IsValid() {
		family, address := "IPv4", s.Address.String()
		if s.Address.Addr().Is6() {
			family = "IPv6"
		}
		if s.Gateway.IsValid() {
			address += "/" + s.Gateway.String()
		}
		wired = family + "=" + address + "\n" + line("Nameservers=", s.nameServers(","))
		if s.Wireless {
			wired, wireless = "", wired
		}
	}
	if wired == "" {
		p.drop(connmanStatic)
	} else {
		p.write(connmanStatic, fmt.Sprintf("[service_prolestatic]\nType=ethernet\nMAC=%s\n%s", s.MAC, wired), staticWhy)
	}
	if wifi != nil {
		p.writeSecret(connmanWiFi, connmanWiFiServices(wifi, wireless), "Wi-Fi network")
	}
}

// connmanPort has connman leave alone the interface under a VLAN, if there is one. The last setting of a key counts.
func (p *planner) connmanPort(port string) {
	if port == "" && !p.mentions(connmanConf, textblock.Begin(vlanWhy)) {
		return
	}
	p.editKeyFile(connmanConf, general, vlanWhy, func(f *keyFile) {
		*f = textblock.Without(*f, vlanWhy)
		if port != "" {
			names := strings.Join(union(f.list(general, blacklist), []string{port}), ",")
			*f = append(*f, textblock.New(vlanWhy, fmt.Sprintf("[%s]\n%s=%s\n", general, blacklist, names))...)
		}
	})
}
