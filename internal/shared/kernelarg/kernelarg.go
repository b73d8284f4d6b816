// Package kernelarg reads kernel arguments as the kernel does, and knows those that suit no node.
package kernelarg

import (
	"regexp"
	"slices"
	"strings"
)

var token = regexp.MustCompile(`(?:"[^"]*"|[^ \t\n\v\f"])+`)

// Fields cuts a line at blanks outside double quotes. It reports false if a quote is never closed.
func Fields(line string) (tokens []string, ok bool) {
	return token.FindAllString(line, -1), strings.Count(line, `"`)%2 == 0
}

// Param is a token as the kernel understands it.
type Param struct {
	Key, Value string
	HasValue   bool
}

// Parse drops the quotes, which mean nothing. In the key, a dash and an underscore are the same.
func Parse(token string) Param {
	key, value, hasValue := strings.Cut(strings.ReplaceAll(token, `"`, ""), "=")
	return Param{strings.ReplaceAll(key, "-", "_"), value, hasValue}
}

var overlayScript = regexp.MustCompile(`(?i)overlay|ro-root`)

// Harm says why no node can run with an argument, or returns "".
func Harm(arg string) string {
	p := Parse(arg)
	off := slices.Contains([]string{"0", "n", "no", "f", "false", "off"}, strings.ToLower(p.Value))
	needed := func(controller string) bool {
		return slices.Contains([]string{"memory", "cpu", "cpuset", "pids"}, controller)
	}
	switch key := strings.TrimPrefix(p.Key, "rd."); {
	case key == "systemd.volatile" && !off, key == "overlayroot" && p.Value != "" && p.Value != "disabled",
		key == "boot" && p.Value == "overlay", key == "init" && overlayScript.MatchString(p.Value):
		return "would make a node forget, at each boot, what it has written to its root"
	case key == "cgroup_disable" && slices.ContainsFunc(strings.Split(p.Value, ","), needed):
		return "turns off a cgroup controller that k3s needs"
	case key == "systemd.unified_cgroup_hierarchy" && off, key == "systemd.legacy_systemd_cgroup_controller" && !off,
		key == "SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE" && !off:
		return "asks for cgroup v1, on which a current kubelet does not start"
	}
	return ""
}

var startsWithAddress = regexp.MustCompile(`^(\d+\.|\[)`)

// Identity says what of one machine's an argument sets, or returns "".
func Identity(arg string) string {
	switch p := Parse(arg); {
	case (p.Key == "ip" || p.Key == "nfsaddrs") && startsWithAddress.MatchString(p.Value):
		return "address"
	case strings.HasSuffix(p.Key, ".macaddr"):
		return "MAC address"
	case p.Key == "systemd.machine_id" && p.Value != "firmware":
		return "machine ID"
	case p.Key == "systemd.hostname":
		return "host name"
	}
	return ""
}
