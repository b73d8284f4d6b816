package config

import (
	"cmp"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/shared/tailnet"
)

// TailscaleStable is the version that stands for the newest stable release.
const TailscaleStable = "stable"

type Tailscale struct {
	AuthKey    Secret `yaml:"auth-key" need:"true" doc:"A reusable auth key that is not ephemeral, such as {file: tailscale.key}."`
	ControlURL string `yaml:"control-url,omitempty" doc:"The control server, for Headscale. Default: Tailscale's own."`
	Version    string `yaml:"version,omitempty" is:"tailscale" doc:"A release, or stable (the default)."`
	Archive    string `yaml:"archive,omitempty" doc:"The path of a static archive, tailscale_VERSION_ARCH.tgz, instead of a download."`
}

func (l *loader) checkTailscale(c *Config) {
	t := c.Tailscale
	l.checkAuthKey(t)
	l.checkControlURL(t)
	if t.Archive != "" {
		t.Archive = l.localFile("tailscale.archive", t.Archive)
		if t.Version != "" {
			l.fault("tailscale.version", "cannot go with archive, which has a version of its own",
				"remove one of the two")
		}
	}
	t.Version = cmp.Or(strings.TrimPrefix(t.Version, "v"), TailscaleStable)

	for _, r := range l.clusterRanges {
		if i := slices.IndexFunc(tailnet.Ranges, r.Overlaps); i >= 0 {
			l.fault("tailscale",
				fmt.Sprintf("the tailnet's range %s overlaps the cluster's range %s", tailnet.Ranges[i], r),
				"choose another cluster-cidr or service-cidr")
		} else if r.Addr().Is6() {
			l.fault("tailscale",
				fmt.Sprintf("cannot carry the IPv6 range %s, as its packets are too small for IPv6 inside VXLAN", r),
				"give cluster-cidr and service-cidr IPv4 ranges only")
		}
	}
	l.checkTailnetKeys("k3s.server", c.K3s.Server)
	l.checkTailnetKeys("k3s.agent", c.K3s.Agent)
	l.checkTailnetLink("network", &c.Network)
	for i, n := range c.Nodes {
		key := item("nodes", i)
		l.checkTailnetKeys(key+".k3s.server", n.K3s.Server)
		l.checkTailnetKeys(key+".k3s.agent", n.K3s.Agent)
		l.checkTailnetLink(key+".network", n.Network)
		if p, err := netip.ParsePrefix(n.Address); err == nil && slices.ContainsFunc(tailnet.Ranges, p.Overlaps) {
			l.fault(key+".address", "is in the tailnet's range, whose addresses the control server gives out",
				"give the machine's address on its own LAN, or remove the key")
		}
	}
}

// checkAuthKey never shows the key.
func (l *loader) checkAuthKey(t *Tailscale) {
	const key = "tailscale.auth-key"
	const next = "make a reusable auth key in the tailnet's admin console, " +
		"or with `headscale preauthkeys create --reusable`"
	switch text := strings.TrimSpace(string(t.AuthKey)); {
	case !t.AuthKey.Known():
	case strings.HasPrefix(text, "file:"):
		l.fault(key, "begins with file:, which would be taken for the key itself", "write {file: PATH}")
	case strings.HasPrefix(text, "tskey-api-"):
		l.fault(key, "is an API access token, which cannot log a machine in", next)
	case strings.HasPrefix(text, "tskey-client-"):
		l.fault(key, "is an OAuth client's secret, which is too powerful to put on every machine", next)
	case !l.matches(`^[A-Za-z0-9_-]{8,512}(--TL[A-Za-z0-9+/=-]+)?$`, text): // Tailnet Lock appends a signature
		l.fault(key, "is not an auth key, which is one word of letters, digits and hyphens",
			"give the key alone, or name its file as {file: PATH}")
	default:
		t.AuthKey = Secret(text)
	}
}

func (l *loader) checkControlURL(t *Tailscale) {
	if t.ControlURL == "" {
		return
	}
	u, err := url.Parse(t.ControlURL)
	if err != nil || u.Scheme != "https" && u.Scheme != "http" || u.Hostname() == "" || u.User != nil ||
		u.RawQuery != "" || u.Fragment != "" {
		l.fault("tailscale.control-url", "is not the URL of a server",
			"write it like https://headscale.example.com, with no login and no query")
		return
	}
	t.ControlURL = strings.TrimRight(u.String(), "/")
}

var addressKeys = []string{
	"node-ip", "node-ip+", "advertise-address", "bind-address", "flannel-iface", "flannel-external-ip",
	"vpn-auth", "vpn-auth-file",
}

// checkTailnetKeys refuses the k3s keys that would take traffic off the tailnet.
func (l *loader) checkTailnetKeys(section string, keys K3sKeys) {
	for _, name := range addressKeys {
		if _, ok := keys[name]; ok {
			l.fault(child(section, name), "cannot go with tailscale, where each node uses its tailnet address",
				"remove it")
		}
	}
	if keys.is("flannel-backend", "host-gw") {
		l.fault(section+".flannel-backend", "host-gw needs one Ethernet segment, which a tailnet is not",
			"remove it, for vxlan")
	}
}

func (l *loader) checkTailnetLink(section string, n *Network) {
	if n != nil && strings.HasPrefix(n.Interface, "tailscale") {
		l.fault(section+".interface", "must be the link that Tailscale itself runs over",
			"remove it; the tailscale section puts the cluster on the tailnet")
	}
}
