package distro

import (
	"fmt"
	"strings"

	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// NoSwap turns off and deletes swap files, which wear an SD card out. A swap device is turned off too,
// since it is on the boot disk or on a disk that other machines lack. Swap in RAM stays.
func NoSwap(tree plan.Tree) (changes []plan.Change, warnings []string, err error) {
	const fstab, why = "/etc/fstab", "no swap on the boot disk"
	changes = maskInstalled(tree, why, "dphys-swapfile.service")
	if len(changes) == 0 && draft.Exists(tree, "/etc/init.d/dphys-swapfile") {
		changes = append(changes, mask("dphys-swapfile.service", why))
	}
	if draft.Exists(tree, "/etc/rpi/swap.conf", "/etc/rpi/swap.conf.d",
		"/usr/lib/systemd/system-generators/rpi-swap-generator") {
		const zramOnly = "[Main]\nMechanism=zram\n"
		changes = append(changes, plan.Write("/etc/rpi/swap.conf.d/90-prole.conf", []byte(zramOnly), why))
	}
	var files []string
	if len(changes) > 0 {
		files = append(files, "/var/swap")
	}

	text, err := draft.ReadText(tree, fstab)
	if err != nil {
		return nil, nil, err
	}
	var edited strings.Builder
	for line := range strings.Lines(text) {
		switch f := strings.Fields(line); {
		case len(f) < 3 || f[2] != "swap" || strings.HasPrefix(f[0], "#") || strings.HasPrefix(f[0], "/dev/zram"):
		case strings.HasPrefix(f[0], "/") && !strings.HasPrefix(f[0], "/dev/"):
			files = append(files, strings.ReplaceAll(f[0], `\040`, " "))
			edited.WriteString("# ")
		default:
			warnings = append(warnings, fmt.Sprintf("took out of the base: swap on %s (%s)", f[0], fstab))
			edited.WriteString("# ")
		}
		edited.WriteString(line)
	}
	if edited.String() != text {
		changes = append(changes, draft.Rewrite(tree, fstab, []byte(edited.String()), why))
	}
	for _, file := range files {
		if info, err := tree.Lstat(draft.Name(file)); err == nil && info.Mode().IsRegular() {
			changes = append(changes, plan.Remove(file, why))
		}
	}
	return changes, warnings, nil
}
