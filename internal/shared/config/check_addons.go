package config

import (
	"cmp"
	"fmt"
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
