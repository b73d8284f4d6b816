//go:build linux

package trial

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newStore(t *testing.T, files map[string]string) Store {
	c := At(t.TempDir())
	for name, text := range files {
		check(t, livefs.Write(c.root, plan.Write(name, []byte(text), "")))
	}
	check(t, os.MkdirAll(c.path(paths.BootDiskDir), 0o755))
	return c
}

// state describes every file but the trial's own.
func (c Store) state(t *testing.T) (all string) {
	check(t, filepath.Walk(c.root, func(path string, info fs.FileInfo, err error) error {
		if path == c.path(paths.BootDiskDir) {
			return filepath.SkipDir
		}
		data, _ := os.ReadFile(path)
		target, _ := os.Readlink(path)
		if err == nil && !strings.Contains(path, ".tmp") {
			all += fmt.Sprintln(path[len(c.root):], info.Mode(), target, string(data))
		}
		return err
	}))
	return all
}

var (
	oldFiles = map[string]string{
		paths.NodeBinary: "old program", "/etc/changed": "old", "/etc/removed": "old",
		"/etc/linked": "old", "/etc/rancher/k3s/mine": "old",
	}
	changes = []plan.Change{
		plan.Remove("/etc/removed", ""), plan.WriteSecret("/etc/changed", []byte("new"), ""),
		plan.Symlink("/etc/linked", "changed", ""),
		plan.Mkdir("/etc/added", 0o700, ""), plan.Write("/etc/added/file", []byte("new"), ""),
		plan.Write("/etc/rancher/k3s/mine", []byte("new"), ""), plan.Write(paths.NodeBinary, []byte("new program"), ""),
	}
)

func TestAPowerCutAtAnyWriteIsUndone(t *testing.T) {
	defer func() { atomicfile.Interrupt = nil }()
	for cut := 0; ; cut++ {
		c, writes := newStore(t, oldFiles), 0
		before := c.state(t)
		atomicfile.Interrupt = func(string) error {
			if writes++; writes > cut {
				return errors.New("power cut")
			}
			return nil
		}
		err := c.Prepare(&Journal{Boots: []string{"first"}}, changes)
		if err == nil {
			_, err = c.Write(changes)
		}
		atomicfile.Interrupt = nil
		why, watchErr := c.Watch(t.Context(), Boot{ID: "second"}, time.Now)
		if check(t, watchErr); why != "" {
			program, _ := os.ReadFile(c.path(paths.TrialDir + "/prole-firstboot"))
			if string(program) != "old program" {
				t.Fatalf("cut %d: the watch would run %q", cut, program)
			}
			j, err := c.TakeBack(why)
			check(t, err)
			check(t, c.Finish(j, func() error { return nil }))
		}
		if after := c.state(t); after != before {
			t.Fatalf("cut %d: the boot disk had:\n%s\nand has:\n%s", cut, before, after)
		}
		if err == nil {
			return
		}
	}
}

func TestTheFirstOutcomeStands(t *testing.T) {
	for _, want := range []State{Confirmed, Undone} {
		c := newStore(t, oldFiles)
		later := []plan.Change{plan.Write("/etc/later", nil, "")}
		check(t, c.Prepare(&Journal{Boots: []string{"first"}, Later: later}, changes))
		_, err := c.Write(changes)
		if check(t, err); want == Confirmed {
			_, err = c.Confirm()
			check(t, err)
		}
		_, err = c.TakeBack("late")
		check(t, err)
		j, err := c.Confirm()
		check(t, err)
		check(t, c.Finish(j, func() error { return nil }))
		state := c.state(t)
		if j.State != want || strings.Contains(state, "new program") != (want == Confirmed) ||
			strings.Contains(state, "later") != (want == Confirmed) {
			t.Errorf("want %s, and it is %s:\n%s", want, j.State, state)
		}
	}
}

func TestAPiTriesItsArgumentsOnce(t *testing.T) {
	boot := manifest.Boot{Dir: "/boot/firmware", CmdlineFiles: []string{"/boot/firmware/cmdline.txt"}}
	change := []plan.Change{plan.Write(boot.CmdlineFiles[0], []byte("root=/dev/a new\n"), "")}
	pi := func(release, config string) Store {
		return newStore(t, map[string]string{
			"/proc/sys/kernel/osrelease": release, "/boot/firmware/config.txt": config,
		})
	}
	now, later, err := pi("6.12.47+rpt-rpi-v8", "[pi4]\narm_boost=1\n").OneBoot(boot, change)
	check(t, err)
	if len(now) != 2 || string(now[0].Data) != "root=/dev/a new panic=10 prole.trial\n" ||
		!strings.HasSuffix(string(now[1].Data), "[all]\ncmdline=prole-try.txt\n") ||
		len(later) != 3 || later[0].Path != boot.CmdlineFiles[0] {
		t.Errorf("now %v, and later %v", now, later)
	}
	for name, c := range map[string]Store{
		"Debian's kernel":             pi("6.12.48+deb13-arm64", ""),
		"Ubuntu's own use of tryboot": pi("6.17.0-1003-raspi", "[tryboot]\nos_prefix=new/\n"),
	} {
		if now, _, err := c.OneBoot(boot, change); now != nil || err != nil {
			t.Errorf("with %s: %v, %v", name, now, err)
		}
	}
}
