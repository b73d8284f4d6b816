package scrub

import (
	"regexp"
	"slices"
	"strings"

	"gopkg.in/yaml.v3"
)

var (
	fixedAddress   = finding{"a fixed address", "machines ask DHCP, unless they have an address under nodes"}
	fixedHardware  = finding{"a fixed MAC address or DHCP identifier", ""}
	networkSecrets = finding{"Wi-Fi and VPN networks, with their passwords", "the config has wifi and tailscale"}
)

var address = regexp.MustCompile(`(?i)(\d+(\.\d+){3}|[0-9a-f]{1,4}:[0-9a-f]*:[0-9a-f:]*)(/\d+)?`)

// fixedAddresses is fixedAddress with the first address in each text named.
func fixedAddresses(texts ...string) finding {
	var found []string
	for _, text := range texts {
		if a := address.FindString(text); a != "" && !slices.Contains(found, a) {
			found = append(found, a)
		}
	}
	if found == nil {
		return fixedAddress
	}
	return finding{"the fixed address " + strings.Join(found, " and "), fixedAddress.advice}
}

const (
	nmProfiles = "/etc/NetworkManager/system-connections/*"
	networkd   = "/etc/systemd/network/*.network /etc/systemd/network/*.network.d/*.conf"
	ifupdown   = "/etc/network/interfaces* /etc/network/interfaces.d/*"
	connman    = "/var/lib/connman/*.config"

	indent = `^[ \t]*`
	equals = `[ \t]*=[ \t]*`
	mac    = `[[:xdigit:]]{2}([:-][[:xdigit:]]{2}){5}`
	// section matches the lines of an INI file up to the next heading.
	section = `([ \t]*([^\[\s].*)?\n)*`
)

// networkRules turn a fixed address into DHCP and keep its file, which may also set up a bridge, bond or VLAN.
var networkRules = []rule{
	{
		finding: networkSecrets, files: nmProfiles,
		holding: indent + `(psk|\S*password(-raw)?|wep-key\d|private-key|pin)` + equals + `\S|^\[vpn-secrets\]`,
	},
	{finding: networkSecrets, files: connman, holding: indent + `\w*Passphrase` + equals},
	{finding: networkSecrets, files: "/etc/hostapd/*.conf", holding: `^(wpa_passphrase|wpa_psk|sae_password)=`},
	{
		finding: networkSecrets, files: "FAT/dietpi-wifi.txt /var/lib/dietpi/dietpi-wifi.db",
		holding: `^aWIFI_SSID.*='[^']`,
	},
	{finding: networkSecrets, files: `/var/lib/connman/wifi_* /var/lib/connman-vpn/* FAT/wpa_supplicant.conf
		/var/lib/iwd/*.psk /var/lib/iwd/*.8021x`},
	{
		finding: networkSecrets, files: "/etc/wpa_supplicant/*.conf* /etc/wpa_supplicant.conf",
		holding: indent + `(network|cred)=\{`,
		edits:   []string{indent + `(network|cred)=\{(?s:.*?)(` + indent + `\}.*\n?|\z)`, ""},
	},
	dropLines(networkSecrets, ifupdown, `(wpa|wireless)[-_](ssid|essid|psk|passphrase|password|key)`),
	dropLines(networkSecrets, "/var/lib/connman/settings", `Tethering\.Passphrase`),

	{
		finding: fixedAddress, files: nmProfiles, holding: indent + `address(es)?\d*` + equals + `\S.*`,
		edits: []string{indent + `(address(es)?\d*|gateway)` + equals + `.*\n?`, "",
			indent + "method" + equals + "manual", "method=auto"},
	},
	{
		finding: fixedAddress, files: "/etc/dhcpcd.conf",
		holding: indent + `(static[ \t]+ip6?_address=|(inform|request)[ \t]+\d).*`,
		edits:   []string{indent + `(static[ \t]+(ip6?_address|routers)=|(inform|request)[ \t]+\d).*\n?`, ""},
	},
	{
		finding: fixedAddress, files: networkd, holding: indent + "Address" + equals + `[1-9a-fA-F].*`,
		edits: []string{
			`\n?\z`, "\n",
			indent + `\[(Address|Route)\].*\n` + section, "",
			indent + `(Address|Gateway|DHCP)` + equals + `.*\n`, "",
			`\z`, "\n[Network]\nDHCP=yes\n",
		},
	},
	{
		finding: fixedAddress, files: connman, holding: indent + `IPv[46]` + equals + `[[:xdigit:]]+[.:].*`,
		edits: []string{indent + `IPv[46]` + equals + `[[:xdigit:]]+[.:].*\n?`, ""},
	},
	{
		finding: fixedAddress, files: ifupdown, holding: indent + `address[ \t]+([^1\s]|1[^2]|12[^7]).*`,
		edits: []string{
			`^([ \t]*iface[ \t]+\S+[ \t]+inet[ \t]+)static`, "${1}dhcp",
			`^([ \t]*iface[ \t]+\S+[ \t]+inet6[ \t]+)static`, "${1}auto",
			indent + `(address|netmask|gateway|broadcast|network)[ \t].*\n?`, "",
		},
	},
	{
		finding: fixedAddress, files: "/var/lib/connman/ethernet_*/settings",
		holding: `^IPv[46]\.method=(manual|fixed)(?s:.*?)local_address=.*`,
	},
	{finding: identities, files: "/var/lib/connman/ethernet_*"},
	dropLines(fixedAddress, "FAT/dietpi.txt /boot/dietpi.txt", "AUTO_SETUP_NET_USESTATIC=1"),
	{
		finding: fixedAddress, refuse: true,
		files: ifupdown + " /etc/rc.local /etc/network/if-up.d/* /etc/systemd/system/*.service /etc/crontab" +
			" /etc/cron.d/* /etc/NetworkManager/dispatcher.d/* /etc/networkd-dispatcher/*/* /etc/dhcpcd.*-hook",
		holding: `^[^#\n]*\b(ip( -[46])? a(ddr|ddress)? (add|replace)( dev \S+)?|ifconfig \S+( inet)?|` +
			`nmcli .*(ipv[46]\.addr\w*|ip[46])) ["']?[1-9].*`,
	},

	dropLines(fixedHardware, nmProfiles, `(cloned-mac-address|dhcp-client-id|dhcp-duid)`+equals+`[[:xdigit:]]{2}[:;]`),
	dropLines(fixedHardware, "/etc/dhcpcd.conf", `(clientid|duid)[ \t]+"?([[:xdigit:]]{2}:|[^\s#]*\d)`),
	dropLines(fixedHardware, "/etc/dhcp/dhclient.conf", `send dhcp-client-identifier[ \t]+["[:xdigit:]]`),
	dropLines(fixedHardware, ifupdown, `hwaddress[ \t]+(ether[ \t]+)?`+mac),
	dropLines(fixedHardware, networkd+" /etc/systemd/networkd.conf /etc/systemd/networkd.conf.d/*",
		"DUIDRawData"+equals),
	dropLines(fixedHardware, "FAT/config.txt", "force_mac_address="),
	{
		finding: fixedHardware, files: networkd + " /etc/systemd/network/*.link /etc/systemd/network/*.netdev",
		holding: setsMAC, edits: []string{setsMAC, "$1"},
	},
}

// setsMAC leaves out the key of the same name under [Match].
const setsMAC = `^(\[(Link|NetDev)\].*\n` + section + `)[ \t]*MACAddress` + equals + mac + `.*\n?`

// netplan fixes its files, and cloud-init's network-config, which has the same form or an older one.
func (s *scrubber) netplan() {
	const files = "/etc/netplan/*.yaml* FAT/network-config /var/lib/cloud/seed/*/network-config"
	s.eachText(files, func(file, text string) {
		s.editYAML(file, text, func(top *yaml.Node) bool { return s.networkYAML(file, "", top) })
	})
}

// networkYAML works on n, the value of the key parent, and on all below it. It reports whether it changed anything.
func (s *scrubber) networkYAML(file, parent string, n *yaml.Node) (changed bool) {
	take := func(f finding, keys ...string) {
		if drop(n, keys...) {
			s.report(f, file)
			changed = true
		}
	}
	take(networkSecrets, "wifis", "tunnels", "modems", "nm-devices", "auth")
	if parent != "match" && regexp.MustCompile(mac).MatchString(words(value(n, "macaddress"))) {
		take(fixedHardware, "macaddress")
	}
	if addresses := words(value(n, "addresses")); addresses != "" && parent != "nameservers" {
		take(fixedAddresses(strings.Fields(addresses)...), "addresses", "gateway4", "gateway6", "routes", "dhcp4")
		drop(value(n, "networkmanager"), "passthrough")
		set(n, "dhcp4", "true")
	}
	if kind := words(value(n, "type")); kind == "static" || kind == "static6" {
		take(fixedAddresses(words(value(n, "address"))), "type", "address", "netmask", "gateway", "routes")
		set(n, "type", strings.Replace(kind, "static", "dhcp", 1))
	}
	for i, child := range n.Content {
		key := ""
		if n.Kind == yaml.MappingNode && i%2 == 1 {
			key = n.Content[i-1].Value
		}
		changed = s.networkYAML(file, key, child) || changed
	}
	return changed
}
