package config

import (
	"net/url"
	"strings"
)

// External is a cluster that we do not manage.
type External struct {
	URL   string `yaml:"url" need:"true" doc:"Its API, such as https://192.0.2.10:6443."`
	Token Secret `yaml:"token" need:"true" doc:"Its agent token, in the form that begins with K10."`
}

func (l *loader) checkExternal(c *Config) {
	e := c.External
	u, err := url.Parse(e.URL)
	isServer := err == nil && u.Scheme == "https" && u.Hostname() != "" && u.User == nil
	if e.URL != "" && (!isServer || strings.Trim(u.Path, "/") != "") {
		l.fault("external.url", "is not the address of a k3s server", "write it like https://192.0.2.10:6443")
	} else if isServer && l.matches(`(?i)^[^.]*\.local\.?$`, u.Hostname()) {
		l.fault("external.url", "is a name of mDNS, which k3s cannot resolve", "give the server's IP address")
	}
	e.Token = Secret(strings.TrimSpace(string(e.Token)))
	if e.Token != "" && !l.matches(`^K10[0-9a-f]{64}::\S+$`, string(e.Token)) {
		l.fault("external.token", "does not pin the cluster's CA, so a node would send it to whoever answers",
			"take the whole of /var/lib/rancher/k3s/server/agent-token from one of its servers")
	}
	if c.Servers > 1 {
		l.fault("servers", "cannot go with external, where every machine is an agent", "remove it")
	}
	if l.given("addons") {
		l.fault("addons", "cannot go with external, as only our own servers install them", "remove it")
	}
}
