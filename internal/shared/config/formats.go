package config

import "regexp"

// format is a shape of text. Its pattern means the same to Go and to JSON Schema.
type format struct{ name, pattern, what, fix string }

const (
	dnsLabel  = `[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?`
	labelName = `[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?`
	hostName  = `[A-Za-z0-9_]([A-Za-z0-9._-]*[A-Za-z0-9])?`
	account   = `[A-Za-z0-9_][A-Za-z0-9._-]*`
)

var formats = [...]format{
	{"cluster", `^[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?$`, "a cluster name",
		"use up to 40 lower-case letters, digits and inner hyphens"},
	{"host", `^` + dnsLabel + `$`, "a host name", "use up to 63 lower-case letters, digits and inner hyphens"},
	{"user", `^[a-z][a-z0-9_-]{0,31}$`, "a user name",
		"use up to 32 lower-case letters, digits and hyphens, beginning with a letter"},
	{"owner", `^` + account + `(:` + account + `)?$`, "an owner", "write user or user:group"},
	{"country", `^[A-Za-z]{2}$`, "a country code", "use two letters, such as GB, US or DE"},
	{"timezone", `^[A-Za-z][A-Za-z0-9_+-]*(/[A-Za-z0-9_+-]+)*$`, "a time zone",
		"write it like Europe/Oslo or America/New_York"},
	{"package", `^[a-z0-9][a-z0-9+.-]+(:[a-z0-9]+)?(=[A-Za-z0-9.+:~-]+)?$`, "a package name",
		"give one name in each list item, such as [open-iscsi, nfs-common]"},
	{"sysctl", `^[a-z][a-z0-9_]*([./][A-Za-z0-9_*:@-]+)+$`, "the name of a sysctl", "write it like vm.max_map_count"},
	{"module", `^[A-Za-z0-9][A-Za-z0-9_-]{0,54}(\.ko)?$`, "the name of a module",
		"give one name in each list item; a module's options go in a file under /etc/modprobe.d"},
	{"unit", `^[A-Za-z0-9][A-Za-z0-9:_.\\-]{0,120}(@[A-Za-z0-9:_.\\-]{1,120})?$`, "the name of a unit",
		"give one name in each list item, such as [iscsid.service, fstrim.timer]"},
	{"interface", `^[A-Za-z0-9][A-Za-z0-9._-]{0,14}$`, "an interface", "write wired, wifi or a name such as eth0"},
	{"prefix", `^[A-Za-z0-9][A-Za-z0-9._-]{0,14}\*?$`, "the start of an interface name",
		"give one in each list item, such as [wg, zt]"},
	{"path", `^/[^\x00-\x1f\x7f]+$`, "an absolute path below /", "write it like /mnt/media"},
	{"mode", `^(0o|0)?[0-7]{3,4}$`, "an octal mode", `write it like "0644"`},
	{"fstype", `^[a-z0-9][a-z0-9._-]*$`, "a filesystem type", "write it like ext4 or nfs"},
	{"release", `^(stable|latest|testing|v?1\.[0-9]+|v?1\.[0-9]+\.[0-9]+(-rc[0-9]+)?\+k3s[0-9]+)$`,
		"a k3s release or channel", "write it like v1.36.4+k3s1, v1.36, stable or latest"},
	{"tailscale", `^(stable|v?1\.[0-9]{1,4}\.[0-9]{1,4})$`, "a Tailscale release", "write it like 1.102.5, or stable"},
	{"tag", `^v?[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.]+)?$`, "a release", "write it like v1.2.3"},
	{"chart", `^[a-z0-9]([a-z0-9-]{0,48}[a-z0-9])?$`, "a release's name",
		"use up to 50 lower-case letters, digits and inner hyphens"},
	{"namespace", `^` + dnsLabel + `$`, "a namespace", "use up to 63 lower-case letters, digits and inner hyphens"},
	{"options", `^[!-~]+$`, "a list of mount options",
		"separate them with commas and no spaces, and put quotes around the whole"},
	{"flag", `^[a-z0-9][a-z0-9-]*$`, "the name of a k3s key",
		"write it as in k3s's config.yaml, with no leading dashes"},
	{"label-key", `^(` + dnsLabel + `(\.` + dnsLabel + `)*/)?` + labelName + `$`, "a Kubernetes key",
		"use up to 63 letters, digits and inner . _ -, after an optional prefix such as example.com/"},
	{"label-value", `^(` + labelName + `)?$`, "a Kubernetes value", "use up to 63 letters, digits and inner . _ -"},
	{"registry", `^(\*|(` + hostName + `|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?)$`, "a registry's host",
		`write host or host:port with no https:// and no path, or "*"`},
	{"write-kubeconfig-mode", `^0?[0-7]{3}$`, "an octal mode", `write it like "0640"`},
	{"service-node-port-range", `^[0-9]{1,5}[-+][0-9]{1,5}$`, "a range of ports", "write it like 30000-32767"},
	{"etcd-snapshot-schedule-cron", `^((CRON_)?TZ=\S+ +)?(@.+|\S+( +\S+){4})$`, "a cron schedule of five fields",
		`write it like "0 */12 * * *"`},
}

func formatNamed(name string) format {
	for _, f := range formats {
		if f.name == name {
			return f
		}
	}
	panic("config: no format named " + name)
}

// matches compiles on first use, because the node links this package and never loads a config.
func (l *loader) matches(pattern, text string) bool {
	if l.patterns[pattern] == nil {
		l.patterns[pattern] = regexp.MustCompile(pattern)
	}
	return l.patterns[pattern].MatchString(text)
}

func (l *loader) hasFormat(key, text, name string) bool {
	f := formatNamed(name)
	ok := l.matches(f.pattern, text)
	if !ok {
		l.fault(key, quote(text)+" is not "+f.what, f.fix)
	}
	return ok
}
