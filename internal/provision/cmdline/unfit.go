package cmdline

import (
	"regexp"
	"slices"
	"strings"
)

var overlayScript = regexp.MustCompile(`(?i)overlay|ro-root`)

// Harm says why no node can run with an argument, or returns "".
func Harm(arg string) string {
	p := parse(arg)
	off := slices.Contains([]string{"0", "n", "no", "f", "false", "off"}, strings.ToLower(p.value))
	needed := func(controller string) bool {
		return slices.Contains([]string{"memory", "cpu", "cpuset", "pids"}, controller)
	}
	switch key := strings.TrimPrefix(p.key, "rd."); {
	case key == "systemd.volatile" && !off, key == "overlayroot" && p.value != "" && p.value != "disabled",
		key == "boot" && p.value == "overlay", key == "init" && overlayScript.MatchString(p.value):
		return "would make a node forget, at each boot, what it has written to its root"
	case key == "cgroup_disable" && slices.ContainsFunc(strings.Split(p.value, ","), needed):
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
	switch p := parse(arg); {
	case (p.key == "ip" || p.key == "nfsaddrs") && startsWithAddress.MatchString(p.value):
		return "address"
	case strings.HasSuffix(p.key, ".macaddr"):
		return "MAC address"
	case p.key == "systemd.machine_id" && p.value != "firmware":
		return "machine ID"
	case p.key == "systemd.hostname":
		return "host name"
	}
	return ""
}
