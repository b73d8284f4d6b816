// Package distro plans what a general-purpose system needs to become one of
// many identical, unattended machines. It goes by the files that it finds, never
// by a vendor's name.
package distro

import (
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

const unitDir = "/etc/systemd/system/"

// findUnit returns the path of a unit that a package installed, or "".
func findUnit(tree plan.Tree, unit string) string {
	return draft.First(tree, "/usr/lib/systemd/system/"+unit, "/lib/systemd/system/"+unit)
}

func wantLink(target, unit string) string { return unitDir + target + ".wants/" + unit }

// mask keeps unit from starting. Removing its link would not do, because a
// first boot applies presets, which enable it again.
func mask(unit, why string) plan.Change { return plan.Symlink(unitDir+unit, "/dev/null", why) }

// maskInstalled masks those of units that the base has.
func maskInstalled(tree plan.Tree, why string, units ...string) []plan.Change {
	var changes []plan.Change
	for _, unit := range units {
		if findUnit(tree, unit) != "" || draft.Exists(tree, unitDir+unit, wantLink("multi-user.target", unit)) {
			changes = append(changes, mask(unit, why))
		}
	}
	return changes
}

// Unattended keeps the vendor's first boot from waiting for a keyboard. Its
// other work, such as growing root, is left alone.
func Unattended(tree plan.Tree) []plan.Change {
	const why = "nothing waits for a keyboard"
	changes := []plan.Change{mask("systemd-firstboot.service", why)}
	changes = append(changes, maskInstalled(tree, why, "systemd-homed-firstboot.service")...)
	wizard := maskInstalled(tree, why, "userconfig.service")
	if len(wizard) == 0 {
		return changes
	}
	// Raspberry Pi OS gives the console to its wizard, and has sshd print a notice about it.
	changes = append(changes, wizard...)
	if getty := findUnit(tree, "getty@.service"); getty != "" {
		link := wantLink("getty.target", "getty@tty1.service")
		changes = append(changes, plan.Symlink(link, getty, "a login prompt in place of the wizard"))
	}
	return append(changes,
		plan.Remove("/etc/ssh/sshd_config.d/rename_user.conf", why),
		plan.Remove("/etc/xdg/autostart/piwiz.desktop", why))
}

// SSH enables the base's sshd. With keysOnly, it refuses passwords.
func SSH(tree plan.Tree, keysOnly bool) []plan.Change {
	const why = "enable sshd"
	unit := "ssh.service"
	if findUnit(tree, unit) == "" {
		unit = "sshd.service"
	}
	file := findUnit(tree, unit)
	if file == "" {
		return nil
	}
	changes := []plan.Change{plan.Remove("/etc/ssh/sshd_not_to_be_run", why)}
	if target, err := tree.ReadLink(draft.Name(unitDir + unit)); err == nil && target == "/dev/null" {
		changes = append(changes, plan.Remove(unitDir+unit, why))
	}
	// Ubuntu starts sshd through a socket, and enabling both makes them compete for the port.
	if !draft.Exists(tree, wantLink("sockets.target", "ssh.socket"), wantLink("multi-user.target", unit)) {
		changes = append(changes, plan.Symlink(wantLink("multi-user.target", unit), file, why))
	}
	if keysOnly {
		// The first value that sshd reads wins.
		changes = append(changes, plan.Write("/etc/ssh/sshd_config.d/00-prole.conf",
			[]byte("PasswordAuthentication no\n"), "SSH takes keys only"))
	}
	return changes
}
