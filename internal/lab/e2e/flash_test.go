//go:build linux

package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/image/flash/flashtest"
	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lab/terminal"
)

const flashCardSize = 96 << 20

// flashDesk is a directory with an image, pi.img, in which the real program is run.
type flashDesk struct {
	t            *testing.T
	program, dir string
}

func newFlashDesk(t *testing.T) flashDesk {
	t.Helper()
	program, err := lab.GoBuild("./cmd/prole-image", "amd64")
	if err != nil {
		t.Fatal(err)
	}
	d := flashDesk{t, program, t.TempDir()}
	d.add("pi.img", fixture.Build(t, fixture.RaspiOSTrixie))
	return d
}

// add moves a file in, and returns its new path.
func (d flashDesk) add(name, file string) string {
	d.t.Helper()
	path := filepath.Join(d.dir, name)
	if err := os.Rename(file, path); err != nil {
		d.t.Fatal(err)
	}
	return path
}

func (d flashDesk) flash(args ...string) *exec.Cmd {
	cmd := exec.Command(d.program, append([]string{"flash"}, args...)...)
	cmd.Dir = d.dir
	return cmd
}

// script runs flash with no terminal, and wants this exit status.
func (d flashDesk) script(status int, args ...string) (stdout, stderr string) {
	d.t.Helper()
	var out, diagnostics strings.Builder
	cmd := d.flash(args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader("y\n"), &out, &diagnostics
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != status {
		d.t.Fatalf("flash %q: got %v, want the status %d\n%s", args, err, status, &diagnostics)
	}
	return out.String(), diagnostics.String()
}

func TestOperateFlashPromptInATerminal(t *testing.T) {
	d := newFlashDesk(t)
	old := fixture.Build(t, fixture.DebianX86, fixture.RootMiB(64))
	const longName = "usb-Generic_STORAGE_DEVICE_000000000819-0:0"
	first, second := d.add("card", old), d.add(longName, flashtest.Noise(t, flashCardSize))

	for _, keys := range []string{terminal.Enter, "n" + terminal.Enter, terminal.CtrlC, terminal.CtrlD} {
		unchanged := flashtest.Guard(t, first)
		term := terminal.Start(t, d.flash("pi.img", "card"))
		wantContains(t, "the question", term.Await("Erase it? [y/N]"), "erases all of:", "card: a file",
			"64.0 MiB, ext4 labelled")
		term.Type(keys)
		if status := term.Wait(); status != 1 {
			t.Errorf("after %q the status is %d:\n%s", keys, status, term.Screen())
		}
		unchanged()
	}

	term := terminal.Start(t, d.flash("pi.img", "card", longName))
	term.Await("Erase all 2? [y/N]")
	term.Type("y" + terminal.Enter)
	status, screen := term.Wait(), term.Screen()
	t.Logf("the screen:\n%s", screen)
	// A bar that wrapped, or was drawn twice, would break these rows apart.
	rows := regexp.MustCompile(`\[y/N\] y\ncard +done +\[=+\] [\d.]+ MiB / [\d.]+ MiB\n` +
		`\.\.\.\S+819-0:0 +done +\[=+\] .*MiB\ncard: written and verified\n`)
	if status != 0 || !rows.MatchString(screen) {
		t.Errorf("the status is %d, or the screen lacks a finished bar for each card", status)
	}
	fixture.Fsck(t, first)
	fixture.Fsck(t, second)
}

func TestOperateFlashFromAScript(t *testing.T) {
	d := newFlashDesk(t)
	card, data := d.add("card", flashtest.Noise(t, flashCardSize)), d.add("data", flashtest.Noise(t, flashCardSize))
	flashtest.Run(t, "mkfs.ext4", "-qF", "-L", "prole-0123456789", data)

	cardUnchanged, dataUnchanged := flashtest.Guard(t, card), flashtest.Guard(t, data)
	_, stderr := d.script(2, "pi.img", "card")
	wantContains(t, "stderr", stderr, "erases all of", "add --yes")
	_, stderr = d.script(2, "pi.img")
	wantContains(t, "stderr", stderr, "needs a DEVICE")
	_, stderr = d.script(1, "pi.img", "card", "data", "crad", "--yes")
	wantContains(t, "stderr", stderr, "data is a node's data disk", "--erase-data", "crad does not exist",
		"nothing was changed")
	cardUnchanged()
	dataUnchanged()

	stdout, stderr := d.script(0, "pi.img", "card", "data", "--yes", "--erase-data")
	wantContains(t, "stderr", stderr, "warning: data is a node's data disk", "card: writing",
		"data: verifying", "next:")
	if stdout != "card: written and verified\ndata: written and verified\n" || strings.ContainsAny(stderr, "\x1b\r") {
		t.Errorf("stdout is %q, and stderr %q", stdout, stderr)
	}
	fixture.Fsck(t, data)
	stdout, _ = d.script(0, "pi.img", "card", "--yes", "--no-verify")
	if stdout != "card: written, and not verified\n" {
		t.Errorf("stdout is %q", stdout)
	}
	fixture.Fsck(t, card)
}
