package cli

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/image/flash"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

func TestDiskListCannotBeForgedByALabel(t *testing.T) {
	var out strings.Builder
	err := printDisks(newUI(nil, &out, io.Discard), []flash.Disk{
		{Path: "/dev/sdb", Size: 32 << 30, Model: "Generic SD/MMC", Labels: []string{"bootfs", "rootfs"},
			Mounts: []string{"/media/bootfs"}},
		{Path: "/dev/sdc", Size: 1 << 40, Model: "SSD\x1b[2J", Labels: []string{"a\n/dev/sda"}},
	})
	want := `DEVICE    SIZE      MODEL           LABELS
/dev/sdb  32.0 GiB  Generic SD/MMC  bootfs, rootfs (mounted)
/dev/sdc  1.0 TiB   SSD?[2J         a /dev/sda
`
	if err != nil || out.String() != want {
		t.Errorf("got %v and\n%s", err, &out)
	}
}

func TestFlashReportsEachDisk(t *testing.T) {
	var stdout, stderr strings.Builder
	err := reportFlash(newUI(nil, &stdout, &stderr), []string{"a", "b", "c"},
		[]error{hint.With(errors.New("flash a: it broke"), "use another"), nil, context.Canceled}, flashFlags{})
	if hint.ExitCode(err) != 1 || err.Error() != "2 of 3 failed" || !strings.HasSuffix(hint.Next(err), ": a c") {
		t.Errorf("got %v, and then %q", err, hint.Next(err))
	}
	if stdout.String() != "b: written and verified\n" {
		t.Errorf("stdout is %q", &stdout)
	}
	if !strings.HasPrefix(stderr.String(), "error: flash a: it broke\nnext: use another\nwarning: c was not finished") {
		t.Errorf("stderr is %q", &stderr)
	}
}

func TestFlashRefusesBadNamesFirst(t *testing.T) {
	for names, want := range map[string]string{
		"": "has 0 for 2", "pi3": "has 1 for 2", "pi3,pi3": "pi3 twice", "pi3,": "not a host name",
		"pi3,Pi4": "not a host name", "a.b,c": "not a host name", "a," + strings.Repeat("b", 64): "not a host name",
	} {
		cmd := flashCommand(newUI(nil, io.Discard, io.Discard))
		cmd.SilenceErrors, cmd.SilenceUsage = true, true
		cmd.SetArgs([]string{"no.img", "no-card", "no-other-card", "--name", names})
		err := cmd.Execute()
		if hint.ExitCode(err) != 2 || !strings.Contains(err.Error(), want) || hint.Next(err) == "" {
			t.Errorf("%q: got %v, want %q", names, err, want)
		}
	}
}

func TestFlashBarsEndWhereEachDiskDid(t *testing.T) {
	var screen strings.Builder
	ui := newUI(nil, io.Discard, &screen)
	ui.live = true
	bars := newFlashBars(ui, []string{"good", "bad"}, 2048)
	bars.update(1, flash.Writing, 1024)
	bars.update(1, flash.Failed, 0)
	for _, stage := range []flash.Stage{flash.Writing, flash.Verifying, flash.Done} {
		bars.update(0, stage, 2048)
	}
	bars.wait()
	lines := strings.Split(strings.TrimSpace(screen.String()), "\n")
	for i, wants := range [][]string{{"good", "done", "2.0 KiB / 2.0 KiB"}, {"bad", "failed", "1.0 KiB / 2.0 KiB"}} {
		for _, want := range wants {
			if line := lines[len(lines)-2+i]; !strings.Contains(line, want) {
				t.Errorf("%q lacks %q", line, want)
			}
		}
	}
}
