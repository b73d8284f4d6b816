//go:build linux

package apply

import (
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func (c *change) touches(reads func(file string) bool) bool {
	return slices.ContainsFunc(c.Files, func(f protocol.FileChange) bool { return reads(f.Path) })
}

func (c *change) touchesUnder(prefixes ...string) bool {
	return c.touches(func(file string) bool { return text.HasPrefix(file, prefixes...) })
}

// defines reports whether a path is that of a unit or of its template, with a suffix.
func defines(file, unit, suffix string) bool {
	template := regexp.MustCompile(`@.*\.`).ReplaceAllString(unit, "@.")
	return strings.HasSuffix(file, "/system/"+unit+suffix) || strings.HasSuffix(file, "/system/"+template+suffix)
}

func (c *change) command(command ...string) { c.journal.Commands = append(c.journal.Commands, command) }

func (c *change) restart(name string, command ...string) {
	c.Restarts = append(c.Restarts, name)
	c.command(command...)
}

// planServices finds the services that must read their files again.
func (p planner) planServices(c *change, next *manifest.Manifest) {
	changed := slices.DeleteFunc(slices.Clone(p.State.Manifest.Host.Units), func(unit string) bool {
		return !c.touches(func(file string) bool {
			return defines(file, unit, "") || defines(path.Dir(file), unit, ".d")
		})
	})
	// A unit that goes with its file is stopped while systemd still knows how.
	for _, unit := range changed {
		goes := func(f protocol.FileChange) bool { return f.What == protocol.EditRemove && defines(f.Path, unit, "") }
		if !slices.Contains(next.Host.Units, unit) && slices.ContainsFunc(c.Files, goes) {
			c.command("systemctl", "stop", unit)
		}
	}
	if c.touchesUnder("/etc/systemd/", "/usr/lib/systemd/", "/usr/local/lib/systemd/") {
		c.command("systemctl", "daemon-reload")
	}
	if c.touchesUnder("/etc/systemd/journald.conf") {
		c.restart("journald", "systemctl", "try-restart", "systemd-journald.service")
	}
	isRule := func(file string) bool { return path.Dir(file) == "/etc/udev/rules.d" && !netconf.ReadAtBoot(file) }
	if c.touches(isRule) {
		// A rule acts only on an event. One device that takes none is no reason to undo the change.
		c.restart("udev", "sh", "-c", "udevadm control --reload && udevadm trigger || true")
	}
	if c.touchesUnder("/etc/ssh/") {
		c.restart("sshd", "systemctl", "try-reload-or-restart", "ssh.service")
	}
	if manager := netconf.Manager(next.NetworkManager); c.touches(manager.Reads) {
		c.restart(string(manager), manager.Restart()...)
	}
	for _, unit := range changed {
		if slices.Contains(next.Host.Units, unit) {
			// It may need a package of the same change. The next program installs that, and sees that the unit runs.
			c.restart(unit, "systemctl", "restart", "--no-block", unit)
		}
	}
	// k3s and its containerd read the system's certificates once.
	c.journal.RestartK3s = !slices.Equal(p.State.Manifest.Host.CACertificates, next.Host.CACertificates) ||
		c.touchesUnder("/etc/rancher/", "/etc/systemd/system/k3s", "/etc/default/k3s", "/etc/prole/registries/")
}
