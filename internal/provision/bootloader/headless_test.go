package bootloader

import (
	"maps"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/prole-image/prole-image/internal/shared/plan"
)

const (
	debianCloudDefaults = `GRUB_CMDLINE_LINUX="console=tty0 console=ttyS0,115200"
GRUB_TERMINAL_OUTPUT="gfxterm serial"`
	ubuntuCloudDefaults = `GRUB_CMDLINE_LINUX_DEFAULT="console=tty1 console=ttyS0"
GRUB_TERMINAL=console`
)

func apply(tree fstest.MapFS, changes []plan.Change) {
	for _, c := range changes {
		tree[c.Path[1:]] = &fstest.MapFile{Data: c.Data, Mode: c.Mode}
		if c.Op == plan.OpRemove {
			delete(tree, c.Path[1:])
		}
	}
}

// afterUpdate has a shell read GRUB's settings in grub-mkconfig's order, and expand text.
func afterUpdate(t *testing.T, tree fstest.MapFS, text string) string {
	t.Helper()
	script := "set -e\n"
	for _, name := range slices.Sorted(maps.Keys(tree)) {
		if strings.HasPrefix(name, "etc/default/grub") {
			script += string(tree[name].Data) + "\n"
		}
	}
	out, err := exec.CommandContext(t.Context(), "sh", "-c", script+"echo "+text).Output()
	check(t, err)
	return strings.TrimSpace(string(out))
}

func TestHeadless(t *testing.T) {
	const script = `insmod gfxterm
terminal_output gfxterm serial
if terminal_output "gfxterm"; then true; fi
menuentry x {
	linux /k ro console=tty0 console=ttyS0,115200
}
`
	for _, c := range []struct{ defaults, arg, terminal, console string }{
		{debianCloudDefaults, "a=1", "console serial", "tty0"},
		{debianCloudDefaults, "console=ttyS1", "console serial", "ttyS1"},
		{ubuntuCloudDefaults, "a=1", "console", "tty0"},
		{ubuntuCloudDefaults, "console=ttyS0,115200", "console", "ttyS0,115200"},
		{"GRUB_TERMINAL=gfxterm", "a=1", "console", "tty0"},
		{"", "a=1", "console", "tty0"},
	} {
		tree := files(map[string]string{"/boot/grub/grub.cfg": script, "/etc/default/grub": c.defaults})
		for range 2 {
			changes, err := Headless(tree, "")
			check(t, err)
			apply(tree, changes)
			build(t, tree, options(t, "x86", c.arg))
		}
		now := string(tree["boot/grub/grub.cfg"].Data)
		if !strings.HasPrefix(now, "insmod gfxterm\nterminal_output console serial\nif terminal_output console; then") {
			t.Errorf("GRUB still needs a video device:\n%s", now)
		}
		if got := afterUpdate(t, tree, "${GRUB_TERMINAL:-$GRUB_TERMINAL_OUTPUT}"); got != c.terminal {
			t.Errorf("%q: the terminal after an update is %q", c.defaults, got)
		}
		for _, line := range []string{now, afterUpdate(t, tree, "$GRUB_CMDLINE_LINUX $GRUB_CMDLINE_LINUX_DEFAULT")} {
			if last := strings.Fields(line[strings.LastIndex(line, "console="):])[0]; last != "console="+c.console {
				t.Errorf("%q with %s: the last console of %q", c.defaults, c.arg, line)
			}
		}
	}
}
