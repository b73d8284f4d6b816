package distro

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Name returns what the system calls itself, or "".
func Name(tree plan.Tree) string {
	for _, file := range []string{"/etc/os-release", "/usr/lib/os-release"} {
		text, _ := draft.ReadText(tree, file)
		for line := range strings.Lines(text) {
			if name, ok := strings.CutPrefix(strings.TrimSpace(line), "PRETTY_NAME="); ok {
				return strings.Trim(name, `"'`)
			}
		}
	}
	return ""
}

// Timezone sets the time zone. An empty zone keeps the base's.
func Timezone(tree plan.Tree, zone string) (changes []plan.Change, warnings []string) {
	const why = "time zone"
	if zone == "" {
		return nil, nil
	}
	file := path.Join("/usr/share/zoneinfo", zone)
	if !draft.Exists(tree, file) {
		warnings = append(warnings,
			fmt.Sprintf("the base has no %s, so nodes show UTC; check timezone, or add tzdata to packages", file))
	}
	changes = append(changes, plan.Symlink("/etc/localtime", file, why))
	if draft.Exists(tree, "/etc/timezone") {
		changes = append(changes, plan.Write("/etc/timezone", []byte(zone+"\n"), why))
	}
	return changes, warnings
}

func hasSystemd(tree plan.Tree) bool {
	return draft.Exists(tree, "/usr/lib/systemd/systemd", "/lib/systemd/systemd")
}

// CheckInit refuses a base that has another init system in place of systemd.
func CheckInit(tree plan.Tree) error {
	other := draft.First(tree, "/sbin/openrc", "/sbin/runit", "/etc/inittab")
	if other == "" || hasSystemd(tree) {
		return nil
	}
	return hint.With(fmt.Errorf("the base has %s and no systemd, so nothing would start the node", other),
		"use a base with systemd; `prole-image boards` lists some")
}

// Warnings names what the base lacks for a node with this config.
func Warnings(tree plan.Tree, cfg *config.Config) []string {
	var warnings []string
	need := func(program, consequence string) {
		for _, dir := range []string{"/usr/local", "/usr", ""} {
			if draft.Exists(tree, dir+"/sbin/"+program, dir+"/bin/"+program) {
				return
			}
		}
		warnings = append(warnings, fmt.Sprintf("the base has no %s, so %s", program, consequence))
	}
	if !hasSystemd(tree) {
		warnings = append(warnings, "the base has no systemd, so nothing will start the node; use another base")
	}
	// A package is installed at boot, so it serves only for what can wait for the network.
	needPackage := func(program, pkg, consequence string) {
		if !slices.Contains(cfg.Packages, pkg) {
			need(program, fmt.Sprintf("%s; add %s to packages", consequence, pkg))
		}
	}
	needPackage("sshd", "openssh-server", "nobody can log in over the network")
	needPackage("sudo", "sudo", cfg.User.Name+" cannot become root")
	need("mkfs.ext4", "a node cannot format a blank data disk; add e2fsprogs to the base")
	need("e2fsck", "a node cannot check its data disk after a power cut; add e2fsprogs to the base")
	need("blkid", "a node cannot tell what its disks hold; add util-linux to the base")
	need("mount", "a node cannot mount its data disk; add mount to the base")
	if len(cfg.Host.CACertificates) > 0 {
		needPackage("update-ca-certificates", "ca-certificates", "a node cannot trust host.ca-certificates")
	}
	if len(cfg.Packages) > 0 {
		need("apt-get", "the packages in the config cannot be installed")
	}
	for _, m := range cfg.Storage.Mounts {
		if strings.HasPrefix(m.Type, "nfs") || m.Type == "" && strings.Contains(m.Device, ":/") {
			needPackage("mount.nfs", "nfs-common", m.Path+" cannot be mounted")
		}
	}
	if len(cfg.User.SSHKeys) == 0 && cfg.User.PasswordHash == "" {
		warnings = append(warnings,
			cfg.User.Name+" has no SSH key and no password in the config; add user.ssh-keys to be able to log in")
	}
	return warnings
}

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
