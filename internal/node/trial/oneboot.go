//go:build linux

package trial

import (
	"bytes"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/provision/cmdline"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// bootMark shows that the kernel was started with the arguments on trial.
// The dot makes the kernel and systemd pass over it.
const bootMark = "prole.trial"

// trialArgs make a kernel that panics reboot, into the old arguments.
var trialArgs = []string{"panic=10", bootMark}

// PiRebootFile holds the argument with which systemd reboots,
// and PiRebootArgument has the firmware read tryboot.txt once.
const (
	PiRebootFile     = "/run/systemd/reboot-param"
	PiRebootArgument = "0 tryboot"
)

func IsBootFile(boot manifest.Boot, file string) bool {
	return slices.Contains(boot.CmdlineFiles, file) || slices.Contains(boot.GrubFiles, file) ||
		len(boot.CmdlineFiles) > 0 && file == path.Join(boot.Dir, "config.txt")
}

// OneBoot turns changes to the boot loader's files into those that hold for the next
// boot only, and those that make them last. Both are nil where the boot loader cannot do that.
func (s Store) OneBoot(boot manifest.Boot, changes []plan.Change) (now, later []plan.Change, err error) {
	if len(boot.CmdlineFiles) > 0 {
		now, err = s.tryboot(boot, changes)
	} else {
		now, err = s.grubOnce(changes)
	}
	if now == nil || err != nil {
		return nil, nil, err
	}
	later = slices.Clone(changes)
	for _, temporary := range now {
		if !slices.ContainsFunc(changes, func(c plan.Change) bool { return c.Path == temporary.Path }) {
			later = append(later, plan.Remove(temporary.Path, ""))
		}
	}
	return now, later, nil
}

// content is what a file will hold after the changes.
func (s Store) content(file string, changes []plan.Change) ([]byte, error) {
	if i := slices.IndexFunc(changes, func(c plan.Change) bool { return c.Path == file }); i >= 0 {
		return changes[i].Data, nil
	}
	return os.ReadFile(s.path(file))
}

// tryboot needs the Raspberry Pi's own kernel, which passes the request to the firmware,
// and a system that does not use tryboot itself.
func (s Store) tryboot(boot manifest.Boot, changes []plan.Change) ([]plan.Change, error) {
	config, err := s.content(path.Join(boot.Dir, "config.txt"), changes)
	if err != nil {
		return nil, err
	}
	release, _ := os.ReadFile(s.path("/proc/sys/kernel/osrelease")) // without it the kernel is not known to be able
	has := func(text []byte, words ...string) bool {
		return slices.ContainsFunc(words, func(word string) bool { return bytes.Contains(text, []byte(word)) })
	}
	taken := slices.ContainsFunc([]string{"tryboot.txt", "autoboot.txt"}, func(name string) bool {
		_, err := os.Stat(s.path(path.Join(boot.Dir, name)))
		return err == nil
	})
	able := has(release, "+rpt", "-v7", "-v8", "-raspi")
	if !able || taken || has(config, "tryboot", "os_prefix") || len(boot.CmdlineFiles) != 1 {
		return nil, nil
	}
	line, err := s.content(boot.CmdlineFiles[0], changes)
	if err == nil {
		line, err = cmdline.Add(line, trialArgs)
	}
	const name = "prole-try.txt"
	return []plan.Change{
		plan.Write(path.Join(boot.Dir, name), line, ""),
		plan.Write(path.Join(boot.Dir, "tryboot.txt"), fmt.Appendf(nil, "%s\n[all]\ncmdline=%s\n", config, name), ""),
	}, err
}

// grubHook goes before grub.cfg. It reads the other config only if it could first note that it has.
const grubHook = `# For one boot, prole-image tries other kernel arguments.
load_env -f "${config_directory}/prole-try.env" prole_try
if [ "${prole_try}" = 1 ]; then
	set prole_try=0
	if save_env -f "${config_directory}/prole-try.env" prole_try; then
		configfile "${config_directory}/prole-try.cfg"
	fi
fi
`

// grubOnce needs a filesystem that GRUB can write to.
func (s Store) grubOnce(changes []plan.Change) ([]plan.Change, error) {
	sys, err := blockdev.Read(s.root)
	if err != nil || len(changes) != 1 || path.Base(changes[0].Path) != "grub.cfg" {
		return nil, err
	}
	hooked, dir := changes[0], path.Dir(changes[0].Path)
	writable := slices.Contains([]string{"ext2", "ext3", "ext4", "vfat"}, sys.Holding(dir).FSType)
	if leaves := sys.Follow(dir); len(leaves) != 1 || len(leaves[0].Via) > 0 || !writable {
		return nil, nil
	}
	old, err := os.ReadFile(s.path(hooked.Path))
	if err != nil {
		return nil, err
	}
	tried, err := cmdline.AddGRUB(hooked.Data, trialArgs)
	const block, blockSize = "# GRUB Environment Block\nprole_try=1\n", 1024
	hooked.Data = append([]byte(grubHook), old...)
	return []plan.Change{
		{Op: plan.OpWrite, Path: dir + "/prole-try.cfg", Data: tried, Mode: hooked.Mode},
		plan.Write(dir+"/prole-try.env", []byte(block+strings.Repeat("#", blockSize-len(block))), ""),
		hooked,
	}, err
}
