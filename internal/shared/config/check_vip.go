package config

import (
	"fmt"
	"net/netip"
	"strings"
)

const vipKey = "addons.vip.address"

func (l *loader) checkVIP(c *Config) {
	v := c.Addons.VIP
	l.release("addons.vip", &v.Version, defaultKubeVIP, nil)
	if v.Interface == InterfaceWired || v.Interface == InterfaceWiFi {
		l.fault("addons.vip.interface", "must be an interface's name", "write it like eth0, or remove it")
	}
	if c.Tailscale != nil {
		l.fault("addons.vip",
			"cannot go with tailscale: a virtual IP moves within one LAN, and a tailnet does not carry it",
			"remove one of the two")
	}
	vip := l.address(vipKey, &v.Address)
	if !vip.IsValid() {
		return
	}
	if !vip.IsGlobalUnicast() || vip.Is4In6() {
		l.fault(vipKey, v.Address+" is not the address of a host on a LAN", "choose a free address on the servers' LAN")
	}
	if taken := rangeOf(vip, l.clusterRanges); taken.IsValid() {
		l.fault(vipKey, fmt.Sprintf("%s is in %s, which is for pods or services", vip, taken),
			"choose a free address on the servers' LAN, or move that range")
	}
	l.checkVIPKeys(vip, "k3s", c.K3s.K3sSettings)
	for i, n := range c.Nodes {
		l.checkVIPKeys(vip, item("nodes", i)+".k3s", n.K3s)
		l.checkVIPNode(vip, item("nodes", i), n)
	}
	c.addSAN(v.Address)
}

func (l *loader) vipTaken(vip netip.Addr, key, text string) {
	if addr, _ := netip.ParseAddr(text); addr == vip {
		l.fault(vipKey, fmt.Sprintf("%s is also %s, on line %d", vip, key, l.lines[key]),
			"choose an address that no machine has; it moves between the servers")
	}
}

func (l *loader) checkVIPKeys(vip netip.Addr, section string, s K3sSettings) {
	for _, name := range []string{"node-ip", "node-ip+", "node-external-ip", "node-external-ip+", "advertise-address"} {
		for _, text := range commaItems(s.Server[name].Items...) {
			l.vipTaken(vip, section+".server."+name, text)
		}
		for _, text := range commaItems(s.Agent[name].Items...) {
			l.vipTaken(vip, section+".agent."+name, text)
		}
	}
	bound, err := netip.ParseAddr(strings.Join(s.Server["bind-address"].Items, ""))
	if err == nil && !bound.IsUnspecified() {
		l.fault(section+".server.bind-address", "keeps the API from listening on the virtual IP", "remove it")
	}
}

func (l *loader) checkVIPNode(vip netip.Addr, key string, n Node) {
	lan, err := netip.ParsePrefix(n.Address)
	if err != nil {
		return
	}
	l.vipTaken(vip, key+".address", lan.Addr().String())
	l.vipTaken(vip, key+".gateway", n.Gateway)
	switch {
	case lan.Contains(vip) && isEdge(vip, lan):
		l.refuse(vipKey, fmt.Sprintf("%s is not the address of a host in %s", vip, lan.Masked()),
			"choose a free address on that LAN")
	case !lan.Contains(vip) && n.Role == RoleServer && lan.Addr().Is4() == vip.Is4():
		l.refuse(vipKey, fmt.Sprintf("%s is outside %s, the LAN of the server %s", vip, lan.Masked(), key),
			"choose a free address on the servers' LAN")
	}
}
