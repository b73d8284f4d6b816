package netconf

import (
	"fmt"
	"strings"

	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// NetworkManager ignores a profile that anyone but root can read.
const (
	nmDir   = "/etc/NetworkManager"
	nmConf  = nmDir + "/conf.d/zz-prole.conf"
	nmState = "/var/lib/NetworkManager/NetworkManager.state"
)

// nmProfile is one of our connection profiles. Its UUID need only be unique on its machine; a fixed one lets builds
// repeat.
type nmProfile struct {
	name           string
	kind, priority int
	// number is a VLAN's tag, or counts the Wi-Fi networks from 0.
	number int
}

var (
	nmWired  = nmProfile{name: "prole-wired", kind: 1, priority: -999}
	nmWiFi   = nmProfile{name: "prole-wifi", kind: 2, priority: 10}
	nmStatic = nmProfile{name: "prole-static", kind: 3, priority: 100}
	nmPort   = nmProfile{name: "prole-port", kind: 4, priority: 200}
	nmTagged = nmProfile{name: "prole-vlan", kind: 5, priority: 200}
)

// on is the profile for one network of a list.
func (n nmProfile) on(wifi config.WiFiList, i int) nmProfile {
	return nmProfile{numbered(n.name, i), n.kind, n.priority + preference(wifi, i), i}
}

func (n nmProfile) path() string { return nmDir + "/system-connections/" + n.name + ".nmconnection" }

func (n nmProfile) uuid() string {
	return fmt.Sprintf("%08x-5b0a-4c57-9a41-70726f6c65%02x", 0x7c1d3c0e+n.number, n.kind)
}

// connection begins a profile that never stops trying, since nobody is there to restart it.
func (n nmProfile) connection(kind string) string {
	return fmt.Sprintf("[connection]\nid=%s\nuuid=%s\ntype=%s\n"+
		"autoconnect-priority=%d\nautoconnect-retries=0\nauth-retries=0\n", n.name, n.uuid(), kind, n.priority)
}

func (n nmProfile) up() []string {
	return []string{"nmcli", "--wait", "0", "connection", "up", "uuid", n.uuid()}
}

// nmDropFrom removes the profiles of n's kind but for the first few.
func (p *planner) nmDropFrom(n nmProfile, keep int) {
	for i := keep; draft.Exists(p.tree, n.on(nil, i).path()); i++ {
		p.drop(n.on(nil, i).path())
	}
}

const nmDHCP = "\n[ipv4]\nmethod=auto\n\n[ipv6]\nmethod=auto\n"

func (p *planner) networkManager(active bool, wifi config.WiFiList) {
	// += keeps what earlier files have set.
	p.write(nmConf, "[main]\nhostname-mode=none\n\n[keyfile]\nunmanaged-devices+="+p.globs("interface-name:", ",")+"\n",
		"NetworkManager leaves cluster interfaces alone")
	if active {
		p.nmWiredDHCP()
	}
	p.nmDropFrom(nmWiFi, len(wifi))
	if wifi == nil {
		return
	}
	for i, network := range wifi {
		profile := nmWiFi.on(wifi, i)
		p.writeSecret(profile.path(), profile.connection("wifi")+nmWireless(network, "")+nmDHCP, "Wi-Fi network")
	}
	p.editKeyFile(nmState, "main", "NetworkManager starts with Wi-Fi on", func(f *keyFile) {
		f.set("main", "NetworkingEnabled", "true")
		f.set("main", "WirelessEnabled", "true")
	})
}

// nmWiredDHCP undoes the two ways in which a base keeps NetworkManager from running DHCP unasked.
func (p *planner) nmWiredDHCP() {
	const vendor, wirelessOnly = "/usr/lib/NetworkManager/conf.d/", "10-globally-managed-devices.conf"
	if draft.Exists(p.tree, vendor+wirelessOnly) && !draft.Exists(p.tree, nmDir+"/conf.d/"+wirelessOnly) &&
		!enabled(p.tree, Networkd.unit()) {
		p.write(nmDir+"/conf.d/"+wirelessOnly, "", "NetworkManager manages wired interfaces too")
	}
	for _, files := range []string{nmDir + "/*.conf", nmDir + "/conf.d/*.conf", vendor + "*.conf"} {
		if p.mentions(files, "no-auto-default") {
			// multi-connect=3 lets the one profile serve every wired interface.
			p.writeSecret(nmWired.path(), nmWired.connection("ethernet")+"multi-connect=3\n"+nmDHCP, "wired DHCP")
			return
		}
	}
}

func nmWireless(wifi config.WiFi, mac string) string {
	var ssid strings.Builder
	for _, b := range []byte(wifi.SSID) {
		fmt.Fprintf(&ssid, "%d;", b)
	}
	// powersave=2 means off.
	text := fmt.Sprintf("\n[wifi]\nmode=infrastructure\nssid=%s\nhidden=%t\npowersave=2\n", &ssid, wifi.Hidden)
	text += line("mac-address=", mac)
	if wifi.Password == "" {
		return text
	}
	// On a mixed network NetworkManager may choose WPA3, for which a derived key will not do.
	return text + "\n[wifi-security]\nkey-mgmt=wpa-psk\npsk=" + keyFileValue(string(wifi.Password)) + "\n"
}

func (p *planner) nmStatic(s StaticAddress, wifi config.WiFiList) (commands [][]string) {
	switch {
	case !s.Address.IsValid() || s.VLAN != 0:
		p.nmDropFrom(nmStatic, 0)
		return nil
	case s.Wireless:
		p.nmDropFrom(nmStatic, len(wifi))
		for i, network := range wifi {
			profile := nmStatic.on(wifi, i)
			link := profile.connection("wifi") + nmWireless(network, s.MAC.String())
			p.writeSecret(profile.path(), link+nmAddress(s), staticWhy)
		}
	default:
		p.nmDropFrom(nmStatic, 1)
		link := nmStatic.connection("ethernet") + "\n[ethernet]\nmac-address=" + s.MAC.String() + "\n"
		p.writeSecret(nmStatic.path(), link+nmAddress(s), staticWhy)
	}
	return [][]string{nmStatic.up()}
}

func (p *planner) nmVLAN(s StaticAddress) (commands [][]string) {
	if s.VLAN == 0 {
		p.drop(nmPort.path(), nmTagged.path())
		if s.Address.IsValid() {
			return nil
		}
		// Only as it starts does NetworkManager make a DHCP profile for an interface that has none left.
		return [][]string{NetworkManager.Restart()}
	}
	p.writeSecret(nmPort.path(), nmPort.connection("ethernet")+"interface-name="+s.Port+"\n"+
		"\n[ipv4]\nmethod=disabled\n\n[ipv6]\nmethod=disabled\n", vlanWhy)
	// Under another UUID, the link of an earlier tag is taken away.
	tagged, address := nmTagged, nmDHCP
	tagged.number = s.VLAN
	if s.Address.IsValid() {
		address = nmAddress(s)
	}
	link := fmt.Sprintf("interface-name=%s\n\n[vlan]\nid=%d\nparent=%s\n", s.Interface, s.VLAN, s.Port)
	p.writeSecret(tagged.path(), tagged.connection("vlan")+link+address, vlanWhy)
	return [][]string{nmPort.up(), tagged.up()}
}

func nmAddress(s StaticAddress) string {
	family, other, address := "ipv4", "ipv6", s.Address.String()
	if s.Address.Addr().Is6() {
		family, other = other, family
	}
	if s.Gateway.IsValid() {
		address += "," + s.Gateway.String()
	}
	// Each section takes only the name servers of its own family.
	dns := map[string]string{}
	for _, server := range s.servers() {
		if server.Is6() {
			dns["ipv6"] += server.String() + ";"
		} else {
			dns["ipv4"] += server.String() + ";"
		}
	}
	return fmt.Sprintf("\n[%s]\nmethod=manual\naddress1=%s\n%s", family, address, line("dns=", dns[family])) +
		fmt.Sprintf("\n[%s]\nmethod=auto\n%s", other, line("dns=", dns[other]))
}
