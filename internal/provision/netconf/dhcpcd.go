package netconf

import (
	"github.com/prole-image/prole-image/internal/lib/textblock"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// dhcpcd has no drop-ins, so our settings are marked blocks in its one file.
const dhcpcdConf = "/etc/dhcpcd.conf"

func (p *planner) dhcpcd(wifi config.WiFiList) {
	text := "denyinterfaces " + p.globs("", " ") + "\nnohook hostname\n"
	if wifi != nil {
		text += "nohook wpa_supplicant\n" // the hook would start a second one beside ours
	}
	// The block goes first, because below an interface line it would hold for that interface alone.
	p.edit(dhcpcdConf, "dhcpcd leaves cluster interfaces alone", func(lines []string) []string {
		return append(textblock.New("cluster interfaces", text), textblock.Without(lines, "cluster interfaces")...)
	})
}

func (p *planner) dhcpcdStatic(s StaticAddress) {
	ours := func(block string) bool { return p.mentions(dhcpcdConf, textblock.Begin(block)) }
	if !s.Address.IsValid() && s.VLAN == 0 && !ours(staticWhy) && !ours(vlanWhy) {
		return
	}
	p.edit(dhcpcdConf, staticWhy, func(lines []string) []string {
		lines = textblock.Without(textblock.Without(lines, staticWhy), vlanWhy)
		if s.VLAN != 0 {
			lines = append(lines, textblock.New(vlanWhy, "interface "+s.Port+"\nnoipv4\nnoipv6\n")...)
		}
		if !s.Address.IsValid() {
			return lines
		}
		text := "interface " + s.Interface + "\n"
		if s.Address.Addr().Is6() {
			// dhcpcd has no setting for an IPv6 router; it takes the one that is advertised.
			text += "static ip6_address=" + s.Address.String() + "\n"
		} else {
			text += "static ip_address=" + s.Address.String() + "\n" + line("static routers=", s.gateway())
		}
		return append(lines, textblock.New(staticWhy, text+line("static domain_name_servers=", s.nameServers(" ")))...)
	})
}
