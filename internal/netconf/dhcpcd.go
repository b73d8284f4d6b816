package netconf

import (
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/config"
)

// dhcpcd has no drop-ins, so our settings are marked blocks in its one file.
const dhcpcdConf = "/etc/dhcpcd.conf"

func blockMarks(name string) (begin, end string) {
	return "# Begin prole-image: " + name, "# End prole-image: " + name
}

func block(name, text string) []string {
	begin, end := blockMarks(name)
	return strings.Split(begin+"\n"+text+end, "\n")
}

// withoutBlock leaves a block alone if it has lost a mark, so that none of the user's lines go with it.
func withoutBlock(lines []string, name string) []string {
	begin, end := blockMarks(name)
	start := -1
	for i, line := range lines {
		if trim(line) == begin {
			start = i
		} else if trim(line) == end && start >= 0 {
			return slices.Delete(lines, start, i+1)
		}
	}
	return lines
}

func (p *planner) dhcpcd(wifi *config.WiFi) {
	text := "denyinterfaces " + p.globs("", " ") + "\nnohook hostname\n"
	if wifi != nil {
		text += "nohook wpa_supplicant\n" // the hook would start a second one beside ours
	}
	// The block goes first, because below an interface line it would hold for that interface alone.
	p.edit(dhcpcdConf, "dhcpcd leaves cluster interfaces alone", func(lines []string) []string {
		return append(block("cluster interfaces", text), withoutBlock(lines, "cluster interfaces")...)
	})
}

func (p *planner) dhcpcdStatic(s StaticAddress) {
	begin, _ := blockMarks(staticWhy)
	if !s.Address.IsValid() && !p.mentions(dhcpcdConf, begin) {
		return
	}
	p.edit(dhcpcdConf, staticWhy, func(lines []string) []string {
		if lines = withoutBlock(lines, staticWhy); !s.Address.IsValid() {
			return lines
		}
		text := "interface " + s.Interface + "\n"
		if s.Address.Addr().Is6() {
			// dhcpcd has no setting for an IPv6 router; it takes the one that is advertised.
			text += "static ip6_address=" + s.Address.String() + "\n"
		} else {
			text += "static ip_address=" + s.Address.String() + "\n" + line("static routers=", s.gateway())
		}
		return append(lines, block(staticWhy, text+line("static domain_name_servers=", s.nameServers(" ")))...)
	})
}
