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
	Ignore    []string `yaml:"ignore,omitempty" is:"prefix" doc:"Further prefixes of interface names for the network manager to leave alone."`
}

func (l *loader) checkNetwork(key string, n *Network) {
	named := !slices.Contains([]string{"", InterfaceWired, InterfaceWiFi}, n.Interface)
	for i := range n.Ignore {
		prefix := strings.TrimSuffix(n.Ignore[i], "*")
		n.Ignore[i] = prefix
		if named && strings.HasPrefix(n.Interface, prefix) {
			l.fault(item(key+".ignore", i), fmt.Sprintf("covers %s, which is to carry the cluster", n.Interface),
				"remove it, or make it longer")
		}
	}
}
