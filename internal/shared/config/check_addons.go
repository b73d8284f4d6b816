package config

import (
	"cmp"
	"fmt"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strings"
)

func (l *loader) checkAddons(c *Config) {
	a := &c.Addons
	if a.Calico == nil && l.given("addons.calico") {
		a.Calico = &Calico{}
	}
	if l.filled("addons.vip", a.VIP != nil, "its settings") {
		l.checkVIP(c)
	}
	if a.Calico != nil {
		l.checkCalico(c)
	}
	if l.filled("addons.flux", a.Flux != nil, "its settings") {
		l.checkFlux(a.Flux)
	}
	sources := map[Manifest]string{}
	for i := range a.Manifests {
		m, key := &a.Manifests[i], item("addons.manifests", i)
		if m.Source == "" && l.unread[key+".source"] {
			continue
		}
		m.Source = l.source(key, m.Source)
		if first, twice := sources[*m]; twice && m.Source != "" {
			l.fault(key, fmt.Sprintf("%s is already used by %s on line %d", quote(m.Source), first, l.lines[first]),
				"remove one of the two, or give each its own namespace")
		}
		sources[*m] = key
	}
	names := map[string]string{}
	for i := range a.Charts {
		key := item("addons.charts", i)
		l.once(names, key+".name", a.Charts[i].Name)
		l.checkChart(key, &a.Charts[i], c.K3s.Server)
	}
}

// IsURL tells a source that is downloaded from a local one.
func IsURL(source string) bool { return strings.Contains(source, "://") }

// sources makes the local ones of a list absolute.
func (l *loader) sources(key string, list []string) {
	seen := map[string]string{}
	for i := range list {
		list[i] = l.source(item(key, i), list[i])
		l.once(seen, item(key, i), list[i])
	}
}

// source checks an https URL, a local file or a local directory. It returns "" after a fault.
func (l *loader) source(key, name string) string {
	if IsURL(name) {
		if l.plainURL(key, name, "https") == nil {
			return ""
		}
		return name
	}
	if info, err := os.Stat(l.localPath(name)); err == nil && info.IsDir() && name != "" {
		return l.localPath(name)
	}
	return l.localFile(key, name)
}

// plainURL accepts only a URL that may be shown, and written to the lock. It returns nil after a fault.
func (l *loader) plainURL(key, text string, schemes ...string) *url.URL {
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" || !slices.Contains(schemes, u.Scheme) {
		l.refuse(key, "is not an "+strings.Join(schemes, " or ")+" URL", "write it like "+schemes[0]+"://HOST/PATH")
		return nil
	}
	_, password := u.User.Password()
	if password || u.User != nil && u.Scheme != "ssh" || u.RawQuery != "" || u.Fragment != "" {
		l.refuse(key, "has a login, a query or a fragment, which may be a secret",
			"leave that out; use username and password where there are such keys, or else a local file")
		return nil
	}
	return u
}

// release gives a version its v, or the default.
func (l *loader) release(key string, version *string, standard string, source []string) {
	if *version != "" && len(source) > 0 {
		l.fault(key+".version", "cannot go with source, which has a version of its own", "remove one of the two")
	}
	l.sources(key+".source", source)
	*version = "v" + strings.TrimPrefix(cmp.Or(*version, standard), "v")
}

func (k K3sKeys) is(name, value string) bool { return slices.Contains(k[name].Items, value) }

// imply sets a server key that an add-on needs, unless the config gives it.
func (c *Config) imply(name, value string) {
	if _, given := c.K3s.Server[name]; !given {
		c.setServerKey(name, Scalar(value))
	}
}

// addSAN puts a name or an address into the API's certificate.
func (c *Config) addSAN(name string) {
	key, names := serverList(c.K3s.Server, "tls-san")
	if !slices.Contains(names, name) {
		c.setServerKey(strings.TrimPrefix(key, "k3s.server."), List(append(names, name)...))
	}
}

func (c *Config) setServerKey(name string, value K3sValue) {
	if c.K3s.Server == nil {
		c.K3s.Server = K3sKeys{}
	}
	c.K3s.Server[name] = value
}

func (l *loader) checkChart(key string, c *Chart, server K3sKeys) {
	c.Namespace = cmp.Or(c.Namespace, "default")
	for i, file := range c.ValuesFiles {
		c.ValuesFiles[i] = l.localFile(item(key+".values-files", i), file)
	}
	if server.is("disable-helm-controller", "true") {
		l.fault(key, "needs k3s's Helm controller, which is turned off", "remove k3s.server.disable-helm-controller")
	}
	_, disabled := serverList(server, "disable")
	if (c.Name == "traefik" || c.Name == "traefik-crd") && !slices.Contains(disabled, "traefik") {
		l.fault(key+".name", "is that of a chart which k3s installs itself", "add traefik to k3s.server.disable")
	}
	if l.given(key+".username") != l.given(key+".password") {
		l.fault(key, "has only one of username and password", "give both, or neither")
	}
	if c.Version != "" && !l.matches(`^v?[0-9]+\.[0-9]+\.[0-9]+([-+][0-9A-Za-z.+-]+)?$`, c.Version) {
		l.fault(key+".version", quote(c.Version)+" is not one version", "write it like 1.2.3")
	}
	if strings.HasPrefix(c.Repo, "oci://") {
		c.Chart, c.Repo = strings.TrimRight(c.Repo, "/")+"/"+cmp.Or(c.Chart, c.Name), ""
	}
	switch {
	case c.Repo != "":
		l.plainURL(key+".repo", c.Repo, "https", "http")
		if c.Password != "" && strings.HasPrefix(c.Repo, "http:") {
			l.fault(key+".password", "would be sent in the clear", "give an https repo")
		}
		c.Repo, c.Chart = strings.TrimRight(c.Repo, "/"), cmp.Or(c.Chart, c.Name)
		if strings.Contains(c.Chart, "/") {
			l.fault(key+".chart", "is not a chart's name alone",
				"with repo, write cert-manager and not jetstack/cert-manager")
		}
	case c.Chart == "":
		l.fault(key, "does not say where the chart is", "add repo, or give chart as a directory, an archive or a URL")
	case strings.HasPrefix(c.Chart, "oci://"):
		if l.plainURL(key+".chart", c.Chart, "oci") != nil && c.Version == "" {
			l.fault(key+".version", "is missing, and the lock cannot pin a chart in a registry", "add it")
		}
	default:
		c.Chart = l.source(key+".chart", c.Chart)
		if c.Version != "" {
			l.fault(key+".version", "has no effect without repo", "remove it, or add repo")
		}
	}
}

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
