package distro

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// HostFile is the name of each file of host settings. Where several are read in order, ours is the last, and wins.
const HostFile = "zz-prole.conf"

const (
	sysctlFile    = "/etc/sysctl.d/" + HostFile
	modulesFile   = "/etc/modules-load.d/" + HostFile
	timesyncdFile = "/etc/systemd/timesyncd.conf.d/" + HostFile
	chronyFile    = "/etc/chrony/conf.d/" + HostFile
)

// keepSysctls has the values copied before systemd sets them at boot, since the kernel forgets its defaults.
const keepSysctls = `[Service]
ExecStartPre=-/bin/sh -c 'mkdir -p %[1]s; cp -n --parents %[2]s %[1]s 2>/dev/null'
`

// Host plans the files by which the system takes the host settings at each boot. The node itself enables the units,
// which may come from a package that is not installed yet.
func Host(tree plan.Tree, h config.Host, packages []string) (changes []plan.Change) {
	write := func(file, why string, lines ...string) {
		changes = append(changes, plan.Write(file, []byte(strings.Join(lines, "\n")+"\n"), why))
	}
	if len(h.Sysctl) > 0 {
		var lines, files []string
		for _, name := range slices.Sorted(maps.Keys(h.Sysctl)) {
			lines, files = append(lines, name+" = "+h.Sysctl[name]), append(files, config.SysctlPath(name))
		}
		write(sysctlFile, "host.sysctl", lines...)
		changes = append(changes, plan.Write(unitDir+"systemd-sysctl.service.d/prole.conf",
			fmt.Appendf(nil, keepSysctls, paths.EarlierSysctls, strings.Join(files, " ")), "host.sysctl"))
	}
	if len(h.Modules) > 0 {
		write(modulesFile, "host.modules", h.Modules...)
	}
	if len(h.NTP) == 0 {
		return changes
	}
	// The empty value drops the base's servers, and those that a DHCP client's hook has written.
	write(timesyncdFile, "host.ntp", "[Time]", "NTP=", "NTP="+strings.Join(h.NTP, " "))
	isChrony := func(item string) bool { return config.PackageName(item) == "chrony" }
	if draft.Exists(tree, "/usr/sbin/chronyd") || slices.ContainsFunc(packages, isChrony) {
		// Where the base has servers with NTS, as Ubuntu's does, chrony would follow no other without them.
		lines := []string{"authselectmode ignore"}
		for _, server := range h.NTP {
			lines = append(lines, "server "+server+" iburst prefer")
		}
		write(chronyFile, "host.ntp", lines...)
	}
	return changes
}
