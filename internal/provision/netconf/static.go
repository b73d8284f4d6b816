package netconf

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

const (
	staticWhy = "static address"
	vlanWhy   = "VLAN"
)

// StaticAddress is the fixed address of one interface. Without an Address it means DHCP.
type StaticAddress struct {
	Interface string
	MAC       net.HardwareAddr
	Wireless  bool
	// VLAN is the tag if Interface is a VLAN's link, and Port the interface under it, which gets no address.
	VLAN    int
	Port    string
	Address netip.Prefix
	Gateway netip.Addr
	// DNS defaults to the gateway.
	DNS []netip.Addr
}

func (s StaticAddress) servers() []netip.Addr {
	if len(s.DNS) == 0 && s.Gateway.IsGlobalUnicast() {
		return []netip.Addr{s.Gateway}
	}
	return s.DNS
}

func (s StaticAddress) nameServers(separator string) string {
	var list []string
	for _, server := range s.servers() {
		list = append(list, server.String())
	}
	return strings.Join(list, separator)
}

func (s StaticAddress) gateway() string {
	if !s.Gateway.IsValid() {
		return ""
	}
	return s.Gateway.String()
}

// line is a setting, or nothing if it has no value.
func line(setting, value string) string {
	if value == "" {
		return ""
	}
	return setting + value + "\n"
}

// Static returns the changes that give an interface its address and VLAN, or that take
// earlier ones away, and the commands that make the running manager read them.
func Static(tree plan.Tree, m Manager, s StaticAddress, wifi config.WiFiList) ([]plan.Change, [][]string, error) {
	if s.Address.IsValid() && (s.Interface == "" || len(s.MAC) == 0) {
		return nil, nil, fmt.Errorf("set the address %s: there is no interface with a MAC address to put it on",
			s.Address)
	}
	if s.Address.IsValid() && s.Wireless && wifi == nil && (m == Connman || m == NetworkManager) {
		err := fmt.Errorf("set a static address on %s: the config names no Wi-Fi network", s.Interface)
		return nil, nil, hint.With(err, "add a wifi section and build again")
	}
	p := &planner{tree: tree}
	var commands [][]string
	switch m {
	case Connman:
		p.connmanStatic(s, wifi)
		p.connmanPort(s.Port)
		commands = [][]string{m.Restart()}
	case NetworkManager:
		commands = slices.Concat([][]string{{"nmcli", "connection", "reload"}}, p.nmVLAN(s), p.nmStatic(s, wifi))
	case Dhcpcd:
		p.dhcpcdStatic(s)
		// Not `dhcpcd --rebind`, which starts a stray daemon if the unit is not up yet.
		commands = [][]string{{"systemctl", "try-reload-or-restart", m.unit()}}
		for _, leased := range union([]string{s.Interface, s.Port}) {
			// With "persistent", as Debian sets it, a restart would leave the lease on the
			// interface, never to be renewed. This fails if dhcpcd has not started, and so has none.
			commands = slices.Insert(commands, 0, []string{"sh", "-c", `dhcpcd --release "$0" || true`, leased})
		}
	case Networkd:
		p.networkdVLAN(s)
		commands = p.networkdStatic(s)
	default:
		if s.Address.IsValid() || s.VLAN != 0 {
			return nil, nil, noManager("set a static address or a VLAN")
		}
	}
	return p.changes, commands, p.err
}
