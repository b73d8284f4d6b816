package config

import (
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"
)

// check applies the rules that tags cannot state, and puts values into canonical form.
func (l *loader) check(c *Config) {
	l.checkUser(&c.User)
	l.checkWiFi(c.WiFi)
	l.checkNetwork("network", &c.Network)
	c.setSystem(l.checkSystem("", c.system()))
	l.checkBoards(c)
	if c.CloudInit.UserData != "" {
		l.loadUserData(&c.CloudInit)
	}
	l.checkStorage("storage", &c.Storage)
	l.checkK3s(c)
	l.checkRegistries(c)
	if t := c.Drain.Timeout; t < time.Second || t > time.Hour {
		l.fault("drain.timeout", t.String()+" is out of range", "use between 1s and 1h")
	}
	l.checkNodes(c)
	l.checkMachineValues(c)
	if l.filled("tailscale", c.Tailscale != nil, "auth-key") {
		l.checkTailscale(c)
	}
	if l.filled("updates", c.Updates != nil, "window") {
		l.checkUpdates(c)
	}
	l.checkAddons(c)
	if l.filled("backups", c.Backups != nil, "to and recipient") {
		l.checkBackups(c)
	}
	if l.filled("external", c.External != nil, "url and token") {
		l.checkExternal(c)
	}
}

// filled returns present, and reports a section that is written with nothing under it.
func (l *loader) filled(key string, present bool, needs string) bool {
	if !present && l.given(key) {
		l.fault(key, "is empty", "add "+needs+" under it, or remove it")
	}
	return present
}

func (l *loader) checkPeer(key, peer string) {
	host := peer
	if h, port, err := net.SplitHostPort(peer); err == nil {
		if n, err := strconv.ParseUint(port, 10, 16); err == nil && n > 0 {
			host = h
		}
	}
	if _, err := netip.ParseAddr(host); err != nil && !l.isDNSName(strings.TrimSuffix(host, ".")) {
		l.fault(key, quote(peer)+" is neither an address nor a DNS name",
			"write it like 192.0.2.10 or pi1.example.com, one in each list item")
	}
}

func (l *loader) isDNSName(host string) bool {
	return l.matches(`^`+hostName+`$`, host) && !l.matches(`^[0-9.]+$`, host)
}
