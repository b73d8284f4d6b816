package netconf

import (
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// NetworkManager ignores a profile that anyone but root can read.
const (
	nmDir    = "/etc/NetworkManager"
	nmConf   = nmDir + "/conf.d/zz-prole.conf"
	nmState  = "/var/lib/NetworkManager/NetworkManager.state"
	nmWired  = nmDir + "/system-connections/prole-wired.nmconnection"
	nmWiFi   = nmDir + "/system-connections/prole-wifi.nmconnection"
	nmStatic = nmDir + "/system-connections/prole-static.nmconnection"
)

// A profile's UUID need only be unique on its machine; fixed ones let builds repeat.
const (
	nmWiredUUID  = "7c1d3c0e-5b0a-4c57-9a41-70726f6c6501"
	nmWiFiUUID   = "7c1d3c0e-5b0a-4c57-9a41-70726f6c6502"
	nmStaticUUID = "7c1d3c0e-5b0a-4c57-9a41-70726f6c6503"
)

const nmDHCP = "\n[ipv4]\nmethod=auto\n\n[ipv6]\nmethod=auto\n"

func (p *planner) networkManager(active bool, wifi *config.WiFi) {
	// += keeps what earlier files have set.
	p.write(nmConf, "[main]\nhostname-mode=none\n\n[keyfile]\nunmanaged-devices+="+p.globs("interface-name:", ",")+"\n",
		"NetworkManager leaves cluster interfaces alone")
	if active {
		p.nmWiredDHCP()
	}
	if wifi == nil {
		p.drop(nmWiFi)
		return
	}
	profile := nmConnection("prole-wifi", nmWiFiUUID, "wifi", 10)
	p.writeSecret(nmWiFi, profile+nmWireless(wifi, "")+nmDHCP, "Wi-Fi network")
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
			profile := nmConnection("prole-wired", nmWiredUUID, "ethernet", -999)
			p.writeSecret(nmWired, profile+"multi-connect=3\n"+nmDHCP, "wired DHCP")
			return
		}
	}
}

// nmConnection begins a profile that never stops trying, since nobody is there to restart it.
func nmConnection(id, uuid, kind string, priority int) string {
	return fmt.Sprintf("[connection]\nid=%s\nuuid=%s\ntype=%s\n"+
		"autoconnect-priority=%d\nautoconnect-retries=0\nauth-retries=0\n", id, uuid, kind, priority)
}

func nmWireless(wifi *config.WiFi, mac string) string {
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

func (p *planner) nmStatic(s StaticAddress, wifi *config.WiFi) (commands [][]string) {
	commands = [][]string{{"nmcli", "connection", "reload"}}
	if !s.Address.IsValid() {
		p.drop(nmStatic)
		return commands
	}
	kind, link := "ethernet", "\n[ethernet]\nmac-address="+s.MAC.String()+"\n"
	if s.Wireless {
		kind, link = "wifi", nmWireless(wifi, s.MAC.String())
	}
	text := nmConnection("prole-static", nmStaticUUID, kind, 100) + link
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
	text += fmt.Sprintf("\n[%s]\nmethod=manual\naddress1=%s\n%s", family, address, line("dns=", dns[family]))
	text += fmt.Sprintf("\n[%s]\nmethod=auto\n%s", other, line("dns=", dns[other]))
	p.writeSecret(nmStatic, text, staticWhy)
	return append(commands, []string{"nmcli", "--wait", "0", "connection", "up", "uuid", nmStaticUUID})
}

// keyFile is the lines of a GLib key file, edited in place so that comments stay.
type keyFile []string

// editKeyFile fixes the lines for which GLib would refuse the whole file, and
// with it our settings, and then lets change work on it.
func (p *planner) editKeyFile(path, firstGroup, why string, change func(f *keyFile)) {
	p.edit(path, why, func(lines []string) []string {
		var f keyFile
		grouped := false
		for i, line := range lines {
			text := trim(line)
			_, isGroup := groupName(line)
			key, _, isKey := strings.Cut(text, "=")
			switch {
			case text == "" || text[0] == '#':
			case isGroup:
				grouped = true
			case !isKey || key == "" || strings.ContainsAny(key, "[]"):
				p.warn("%s: line %d made the whole file unreadable, and is now a comment", path, i+1)
				line = "# " + line
			case !grouped:
				p.warn("%s: line %d stood above every group, which made the whole file unreadable; "+
					"it is now under [%s]", path, i+1, firstGroup)
				f, grouped = append(f, "["+firstGroup+"]"), true
			}
			f = append(f, line)
		}
		change(&f)
		return f
	})
}

// keyFileValue escapes text so that GLib reads it back unchanged.
func keyFileValue(text string) string {
	return strings.NewReplacer(`\`, `\\`, " ", `\s`, "\n", `\n`, "\r", `\r`, "\t", `\t`).Replace(text)
}

// trim takes off only what GLib counts as space.
func trim(s string) string { return strings.Trim(s, " \t\f") }

func groupName(line string) (string, bool) {
	name, opens := strings.CutPrefix(trim(line), "[")
	name, closes := strings.CutSuffix(name, "]")
	return name, opens && closes && name != "" && !strings.ContainsAny(name, "[]")
}

// find returns the line of the key's last setting, which is the one that
// counts, and the line at which a new setting would go. Each is -1 if there is none.
func (f *keyFile) find(group, key string) (setting, next int) {
	setting, next = -1, -1
	inside := false
	for i, line := range *f {
		if name, ok := groupName(line); ok {
			inside = name == group
			if inside {
				next = i + 1
			}
		} else if k, _, ok := strings.Cut(trim(line), "="); ok && inside && !strings.HasPrefix(k, "#") {
			next = i + 1
			if trim(k) == key {
				setting = i
			}
		}
	}
	return setting, next
}

// list returns the items of a comma-separated value.
func (f *keyFile) list(group, key string) []string {
	i, _ := f.find(group, key)
	if i < 0 {
		return nil
	}
	_, value, _ := strings.Cut((*f)[i], "=")
	return union(strings.Split(value, ","))
}

func (f *keyFile) set(group, key string, items ...string) {
	line := key + "=" + strings.Join(items, ",")
	switch setting, next := f.find(group, key); {
	case setting >= 0:
		(*f)[setting] = line
	case next >= 0:
		*f = slices.Insert(*f, next, line)
	default:
		*f = append(*f, "["+group+"]", line)
	}
}
