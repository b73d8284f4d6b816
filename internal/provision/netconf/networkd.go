package netconf

import (
	"cmp"
	"fmt"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// An interface gets the first file that matches it, by name across all
// directories. So the early files overrule the base and netplan, whose files
// begin with 10, and the late ones serve only what those leave out.
const (
	networkdUnmanaged = "/etc/systemd/network/00-prole-unmanaged.network"
	networkdStatic    = "/etc/systemd/network/01-prole-static.network"
	networkdPort      = "/etc/systemd/network/01-prole-port.network"
	networkdVLAN      = "/etc/systemd/network/02-prole-vlan.network"
	networkdVLANLink  = "/etc/systemd/network/02-prole-vlan.netdev"
	networkdWired     = "/etc/systemd/network/zz-prole-wired.network"
	networkdWiFi      = "/etc/systemd/network/zz-prole-wifi.network"
	networkdConf      = "/etc/systemd/networkd.conf.d/prole.conf"
	networkdWait      = "/etc/systemd/system/systemd-networkd-wait-online.service.d/prole.conf"
)

// The route metrics that NetworkManager uses too: wired wins.
const (
	wiredMetric = 100
	wifiMetric  = 600
)

func (p *planner) networkd(active bool, wifi config.WiFiList) {
	p.write(networkdUnmanaged, "[Match]\nName="+p.globs("", " ")+"\n\n[Link]\nUnmanaged=yes\n",
		"networkd leaves cluster interfaces alone")
	p.write(networkdConf, "[Network]\nManageForeignRoutes=no\nManageForeignRoutingPolicyRules=no\n",
		"networkd leaves the cluster's routes alone")
	if wifi == nil {
		p.drop(networkdWiFi)
	} else {
		p.write(networkdWiFi, networkdDHCP("Type=wlan", wifiMetric), "DHCP on Wi-Fi")
		if p.mentions("/etc/netplan/*.yaml", "wifis:") {
			p.warn("the base's netplan files set up Wi-Fi too, and will compete with the config's for the radio")
		}
	}
	if !active {
		return
	}
	p.write(networkdWired, networkdDHCP("Name=en* eth* usb*", wiredMetric), "wired DHCP where the base has none")
	p.write(networkdWait, "[Service]\nExecStart=\nExecStart=/lib/systemd/systemd-networkd-wait-online --any\n",
		"an unplugged port does not hold up the boot")
	// netplan starts networkd only while it has files of its own, which may have been cloud-init's.
	if unit := unitFile(p.tree, Networkd.unit()); unit != "" && !enabled(p.tree, Networkd.unit()) {
		wanted := "multi-user.target.wants/" + Networkd.unit()
		for _, link := range []string{wanted, "dbus-org.freedesktop.network1.service"} {
			p.changes = append(p.changes, plan.Symlink("/etc/systemd/system/"+link, unit, "enable networkd"))
		}
	}
	if !enabled(p.tree, "systemd-resolved.service") {
		p.warn("the base does not enable systemd-resolved, so name servers from DHCP will not be used")
	}
}

// networkdDHCP asks by MAC. The default identifier comes from the machine ID,
// so a freshly flashed machine would get another address.
func networkdDHCP(match string, metric int) string {
	return fmt.Sprintf("[Match]\n%s\n\n[Network]\nDHCP=ipv4\n\n"+
		"[DHCPv4]\nClientIdentifier=mac\nUseHostname=no\nUseDomains=yes\nRouteMetric=%d\n", match, metric)
}

// networkdVLAN runs DHCP on the VLAN's link, unless the file of a static address comes first.
func (p *planner) networkdVLAN(s StaticAddress) {
	if s.VLAN == 0 {
		p.drop(networkdPort, networkdVLAN, networkdVLANLink)
		return
	}
	p.write(networkdPort, "[Match]\nName="+s.Port+"\n\n[Link]\nRequiredForOnline=no\n\n"+
		"[Network]\nLinkLocalAddressing=no\nIPv6AcceptRA=no\nVLAN="+s.Interface+"\n", vlanWhy)
	// cloud-init holds up the boot until networkd is online, so that must not have to wait for the node.
	link := fmt.Sprintf("[NetDev]\nName=%s\nKind=vlan\n\n[VLAN]\nId=%d\n", s.Interface, s.VLAN)
	p.write(networkdVLANLink, link, vlanWhy)
	p.write(networkdVLAN, networkdDHCP("Name="+s.Interface, wiredMetric), vlanWhy)
}

func (p *planner) networkdStatic(s StaticAddress) (commands [][]string) {
	commands = [][]string{{"networkctl", "reload"}}
	if !s.Address.IsValid() {
		p.drop(networkdStatic)
		return commands
	}
	text := fmt.Sprintf("[Match]\nName=%s\nMACAddress=%s\n\n[Network]\nAddress=%s\n", s.Interface, s.MAC, s.Address)
	text += line("DNS=", s.nameServers(" "))
	if s.Gateway.IsValid() {
		metric := wiredMetric
		if s.Wireless {
			metric = wifiMetric
		}
		text += fmt.Sprintf("\n[Route]\nGateway=%s\nMetric=%d\n", s.Gateway, metric)
	}
	p.write(networkdStatic, text, staticWhy)
	return append(commands, []string{"networkctl", "reconfigure", cmp.Or(s.Port, s.Interface)})
}
