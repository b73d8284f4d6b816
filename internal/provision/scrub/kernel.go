package scrub

import (
	"errors"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/provision/bootloader"
	"github.com/prole-image/prole-image/internal/provision/cmdline"
	"github.com/prole-image/prole-image/internal/shared/kernelarg"
)

// oneMachine matches the arguments that name a disk or hold a credential, and those with which
// Raspberry Pi Imager starts firstrun.sh, which is gone.
var oneMachine = regexp.MustCompile(`^(resume(_offset)?=|(rd\.)?luks\.(uuid|name|key)=|network-config=|` +
	`systemd\.((mount|swap)-extra|set_credential\w*)=|` +
	`systemd\.(run=.*/firstrun\.sh|run_success_action=reboot|unit=kernel-command-line\.target)$)`)

// kernelArgs edits each command line, and the settings from which a kernel update writes them again.
func (s *scrubber) kernelArgs() {
	cmdlines, scripts, err := bootloader.CommandLines(s.tree, s.Board, s.BootDir)
	s.check(err)
	for _, file := range slices.Concat(cmdlines, s.glob("/etc/default/raspi-extra-cmdline /etc/kernel/cmdline")) {
		s.editArgs(file, cmdline.Edit)
	}
	for _, file := range scripts {
		s.editArgs(file, cmdline.EditGRUB)
	}
	for _, file := range s.glob("/etc/default/grub /etc/default/grub.d/*.cfg") {
		s.editArgs(file, cmdline.EditGRUBDefaults)
	}
	s.checkCgroupDefault()
}

func (s *scrubber) editArgs(file string, edit func([]byte, func(string) string) ([]byte, error)) {
	content := s.read(file)
	changed, roots := false, 0
	out, err := edit(content, func(arg string) string {
		edited := arg
		s.startsReadOnly = s.startsReadOnly || arg == "ro"
		if device, isRoot := strings.CutPrefix(arg, "root="); isRoot {
			// Later entries of a menu may be for other systems.
			name, ok := s.rootDevice(file, device)
			edited = "root=" + name
			if !ok && roots == 0 {
				s.refuse(file, arg+", a root outside the image", "name the image's own root partition there")
			}
			roots++
		} else if f, unfit := unfitArg(arg, strings.Contains(string(content), "firstrun.sh")); unfit {
			s.report(f, file)
			edited = ""
		}
		changed = changed || edited != arg
		return edited
	})
	if !errors.Is(err, cmdline.ErrNoLinuxLine) {
		s.checkRead(file, err)
	}
	if changed {
		s.rewrite(file, string(out))
	}
}

// rootDevice returns what root= is to be, and whether it is in the image.
func (s *scrubber) rootDevice(file, device string) (string, bool) {
	if s.Partition == nil || strings.Contains(device, "$") {
		return device, true
	}
	name, same := s.Partition("/", device)
	if !same || !byPosition(device) {
		return device, same
	}
	s.report(renamed(device, name), file)
	return name, true
}

func unfitArg(arg string, hasFirstRun bool) (finding, bool) {
	name, _, _ := strings.Cut(arg, "=")
	switch harm, identity := kernelarg.Harm(arg), kernelarg.Identity(arg); {
	case harm != "":
		return finding{"the kernel argument " + arg + ", which " + harm, ""}, true
	case identity == "address":
		return fixedAddresses(arg), true
	case identity != "":
		return finding{"the " + identity + " in the kernel argument " + name, ""}, true
	case strings.HasPrefix(name, "systemd.run"), name == "systemd.unit":
		return firstBoot, hasFirstRun && oneMachine.MatchString(arg)
	}
	return finding{"the kernel argument " + name + ", which is for one machine", ""}, oneMachine.MatchString(arg)
}

// checkCgroupDefault refuses a systemd that mounts cgroup v1 unless it is told otherwise.
// The argument is left to the config, so that apply keeps it.
func (s *scrubber) checkCgroupDefault() {
	const unified = "systemd.unified_cgroup_hierarchy"
	old := s.glob("/lib/systemd/libsystemd-shared-23?.so /lib/systemd/libsystemd-shared-24[0-6].so")
	if old == nil || strings.Contains(strings.Join(s.KernelArgs, " "), unified) {
		return
	}
	what := strings.TrimSuffix(strings.Replace(path.Base(old[0]), "libsystemd-shared-", "systemd ", 1), ".so")
	s.refuse(old[0], what+" with cgroup v1", "use a newer base, or add "+unified+"=1 to kernel-args")
}
