//go:build linux

package report

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

type machine struct {
	Reporter
	t       *testing.T
	systemd string
}

func newMachine(t *testing.T, files map[string]string) *machine {
	m := &machine{t: t}
	m.Reporter = Reporter{
		Root: t.TempDir(), BootDir: "/boot", Log: slog.New(slog.DiscardHandler),
		Notify: func(line string) { m.systemd = line },
	}
	for name, text := range files {
		if _, err := atomicfile.Write(filepath.Join(m.Root, name), []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	t.Cleanup(m.Close)
	return m
}

func (m *machine) read(name string) string {
	data, _ := os.ReadFile(filepath.Join(m.Root, name))
	return string(data)
}

func status(state protocol.State, err error) protocol.Status {
	s := protocol.Status{Name: "pi1", State: state, Step: "storage", Address: "192.0.2.7"}
	if err != nil {
		s.Reason = new(protocol.NewProblem(err))
	}
	return s
}

func TestABlockShowsEverywhereAsPlainText(t *testing.T) {
	m := newMachine(t, map[string]string{
		"/sys/class/tty/console/active": "ttyS0 tty0\n", "/dev/ttyS0": "", "/dev/tty0": "",
	})
	m.Show(status(protocol.StateBlocked, reason.DataDiskChoice.Errorf("The label is \x1b[2J.")))
	saved, err := Read(m.Root)
	if err != nil {
		t.Fatal(err)
	}
	for i, text := range []string{
		m.systemd, saved.String(), m.read("/dev/ttyS0"), m.read("/dev/tty0"),
		m.read(paths.Banner), m.read(motdFile), m.read("/boot/" + BootFile),
	} {
		if !strings.Contains(text, "data-disk-choice") || strings.Contains(text, "\x1b") {
			t.Errorf("place %d shows %q", i, text)
		}
	}
}

func TestARebootWritesNothingToTheBootDisk(t *testing.T) {
	m := newMachine(t, nil)
	joined, file := status(protocol.StateJoined, nil), filepath.Join(m.Root, "boot", BootFile)
	m.Show(joined)
	before, err := os.Stat(file)

	next := Reporter{Root: m.Root, BootDir: m.BootDir, Log: m.Log, Notify: m.Notify}
	joined.Address = "192.0.2.8"
	next.Show(status(protocol.StateStarting, &reason.Blocked{Code: reason.NoNetwork}))
	next.Show(joined)
	if after, again := os.Stat(file); errors.Join(err, again) != nil || !os.SameFile(before, after) {
		t.Errorf("the file was written again (%v, %v)", err, again)
	}
}

func TestLEDCountsTheArea(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newPi(t)
		m.Show(status(protocol.StateBlocked, &reason.Blocked{Code: reason.DataOnSD}))
		seen := m.rhythm(22, blink)
		m.Show(status(protocol.StateJoined, nil))
		if want := "111111" + "010101" + "00000000" + "11"; seen != want || m.read(act+"trigger") != "mmc0" {
			t.Errorf("the rhythm is %s, want %s; the trigger ends as %q", seen, want, m.read(act+"trigger"))
		}
	})
}

func TestLEDCodesAreNotTheFirmwares(t *testing.T) {
	const sdOvercurrent = 2 // the firmware's only code with one long flash
	for _, r := range reason.Table {
		if r.Area < 1 || r.Area == sdOvercurrent {
			t.Errorf("%s has %d short flashes", r.Code, r.Area)
		}
	}
}

func TestAChangingDetailDoesNotWearTheBootDisk(t *testing.T) {
	m := newMachine(t, nil)
	versions := map[string]bool{}
	for port := range 100 {
		m.Show(status(protocol.StateBlocked, reason.StepFailed.Errorf("read from port %d", port)))
		versions[m.read("/boot/"+BootFile)] = true
	}
	m.Show(status(protocol.StateJoined, nil))
	if last := m.read("/boot/" + BootFile); len(versions) > 5 || !strings.Contains(last, "joined") {
		t.Errorf("the file had %d versions, and ends as %q", len(versions), last)
	}
}
