package config

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
)

// check applies the rules that tags cannot state, and puts values into canonical form.
func (l *loader) check(c *Config) {
	l.checkUser(&c.User)
	if c.WiFi != nil {
		l.checkWiFi(c.WiFi)
	}
	l.checkNetwork("network", &c.Network)
	c.KernelArgs = l.kernelArgs(c.KernelArgs)
	l.checkConfigTxt(c.ConfigTxt)
	l.checkFiles(c.Files)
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

func (l *loader) checkUser(u *User) {
	if slices.Contains([]string{"root", "daemon", "bin", "sys", "nobody", "sshd"}, u.Name) {
		l.fault("user.name", u.Name+" is a system account", "choose another name; the user may use sudo")
	}
	for i, line := range u.SSHKeys {
		u.SSHKeys[i] = strings.TrimSpace(line)
		if problem := sshKeyProblem(u.SSHKeys[i]); problem != "" {
			l.fault(item("user.ssh-keys", i), problem,
				"paste the one line of a .pub file, such as ~/.ssh/id_ed25519.pub; `ssh-keygen` makes one")
		}
	}
	if u.PasswordHash != "" && !l.matches(`^\$[0-9a-z]+\$[./A-Za-z0-9$=,]{20,}$`, string(u.PasswordHash)) {
		l.fault("user.password-hash", "is not a crypt(3) hash",
			"make one with `openssl passwd -6`; never give the password itself")
	}
}

// countries are the codes of ISO 3166-1, and Kosovo's.
const countries = "AD AE AF AG AI AL AM AO AQ AR AS AT AU AW AX AZ BA BB BD BE BF BG BH BI BJ BL BM BN BO BQ BR BS " +
	"BT BV BW BY BZ CA CC CD CF CG CH CI CK CL CM CN CO CR CU CV CW CX CY CZ DE DJ DK DM DO DZ EC EE EG EH ER ES ET " +
	"FI FJ FK FM FO FR GA GB GD GE GF GG GH GI GL GM GN GP GQ GR GS GT GU GW GY HK HM HN HR HT HU ID IE IL IM IN IO " +
	"IQ IR IS IT JE JM JO JP KE KG KH KI KM KN KP KR KW KY KZ LA LB LC LI LK LR LS LT LU LV LY MA MC MD ME MF MG MH " +
	"MK ML MM MN MO MP MQ MR MS MT MU MV MW MX MY MZ NA NC NE NF NG NI NL NO NP NR NU NZ OM PA PE PF PG PH PK PL PM " +
	"PN PR PS PT PW PY QA RE RO RS RU RW SA SB SC SD SE SG SH SI SJ SK SL SM SN SO SR SS ST SV SX SY SZ TC TD TF TG " +
	"TH TJ TK TL TM TN TO TR TT TV TW TZ UA UG UM US UY UZ VA VC VE VG VI VN VU WF WS XK YE YT ZA ZM ZW"

func (l *loader) checkWiFi(w *WiFi) {
	if len(w.SSID) > 32 {
		l.fault("wifi.ssid", fmt.Sprintf("has %d bytes, and a network's name has at most 32", len(w.SSID)),
			"copy the name from the access point")
	}
	if n := len(w.Password); n > 0 && (n < 8 || n > 63) && !l.matches(`^[0-9A-Fa-f]{64}$`, string(w.Password)) {
		l.fault("wifi.password", "is neither 8 to 63 characters nor 64 hex digits",
			"check it, and put quotes around it; leave it out for an open network")
	}
	w.Country = strings.ToUpper(w.Country)
	if !strings.Contains(countries, w.Country) {
		l.fault("wifi.country", quote(w.Country)+" is not a country in ISO 3166",
			"use the country's code, such as GB for the United Kingdom")
	}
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
