package config

import (
	"fmt"
	"slices"
	"strings"
)

// The kinds of link that Network.Interface may name instead of an interface.
const (
	InterfaceWired = "wired"
	InterfaceWiFi  = "wifi"
)

type Network struct {
	Interface string   `yaml:"interface,omitempty" is:"interface" doc:"wired, wifi or an interface name. Default: any, wired first."`
	VLAN      int      `yaml:"vlan,omitempty" doc:"Carry the cluster over this tagged VLAN, 1 to 4094, of the wired interface."`
	Ignore    []string `yaml:"ignore,omitempty" is:"prefix" doc:"Further prefixes of interface names for the network manager to leave alone."`
}

// VLANLink is the name of the link that a node makes for the VLAN.
func (n Network) VLANLink() string { return fmt.Sprint("vlan", n.VLAN) }

const maxVLAN = 4094

func (l *loader) checkNetwork(key string, n *Network) {
	var needed []string
	if !slices.Contains([]string{"", InterfaceWired, InterfaceWiFi}, n.Interface) {
		needed = append(needed, n.Interface)
	}
	if l.given(key + ".vlan") {
		l.checkVLAN(key, n)
		needed = append(needed, n.VLANLink())
	}
	for i := range n.Ignore {
		prefix := strings.TrimSuffix(n.Ignore[i], "*")
		n.Ignore[i] = prefix
		for _, link := range needed {
			if strings.HasPrefix(link, prefix) {
				l.fault(item(key+".ignore", i), fmt.Sprintf("covers %s, which is to carry the cluster", link),
					"remove it, or make it longer")
			}
		}
	}
}

func (l *loader) checkVLAN(key string, n *Network) {
	switch {
	case n.VLAN < 1 || n.VLAN > maxVLAN:
		l.fault(key+".vlan", "is not a VLAN's ID", "use 1 to 4094, or remove it for the untagged network")
	case n.Interface == InterfaceWiFi || strings.HasPrefix(n.Interface, "wl"):
		l.fault(key+".vlan", "needs a wired interface, as Wi-Fi carries no tags",
			"remove it, and have the access point put that Wi-Fi network into the VLAN")
	case n.Interface == n.VLANLink() || strings.HasSuffix(n.Interface, fmt.Sprint(".", n.VLAN)):
		l.fault(key+".interface", "names the VLAN's own link", "name the wired interface under it, or remove this key")
	}
}
