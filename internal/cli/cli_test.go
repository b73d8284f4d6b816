package cli

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/hinshun/vt10x"
	"github.com/rogpeppe/go-internal/testscript"

	"github.com/prole-image/prole-image/internal/image/nodebin"
	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lab/site"
	"github.com/prole-image/prole-image/internal/lib/download"
)

func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){
		"prole-image": func() { os.Exit(Run(context.Background(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr)) },
	})
}

// TestScripts runs testdata/*.txtar. Each has $BASE, a Pi image; $K3S, a binary
// for it; and a mirror that publishes k3s but no base.
func TestScripts(t *testing.T) {
	base, programs := fixture.Build(t, fixture.RaspiOSTrixie), t.TempDir()
	for _, name := range []string{"prole-firstboot-arm64", "k3s"} {
		if err := os.WriteFile(filepath.Join(programs, name), fixture.ELF("arm64"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	mirror := site.New(t)
	mirror.K3s("v1.36.4+k3s1", site.K3sFiles{Arch: "arm64", Binary: fixture.ELF("arm64")})
	mirror.Channel("stable", "v1.36.4+k3s1")

	testscript.Run(t, testscript.Params{
		Dir:                 "testdata",
		RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Setenv("BASE", base)
			env.Setenv("K3S", filepath.Join(programs, "k3s"))
			env.Setenv(nodebin.DirEnv, programs)
			env.Setenv(download.MirrorEnv, mirror.URL)
			env.Setenv("XDG_CACHE_HOME", filepath.Join(env.WorkDir, "cache"))
			env.Setenv("HOME", filepath.Join(env.WorkDir, "home"))
			env.Setenv("USERPROFILE", filepath.Join(env.WorkDir, "home"))
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){"status": status, "mode": mode},
	})
}

// status N ARGS runs prole-image and wants exit status N.
func status(ts *testscript.TestScript, _ bool, args []string) {
	if err := ts.Exec("prole-image", args[1:]...); fmt.Sprint(err) != "exit status "+args[0] {
		ts.Fatalf("got %v, want exit status %s", err, args[0])
	}
}

// mode OCTAL FILE wants those permissions.
func mode(ts *testscript.TestScript, _ bool, args []string) {
	info, err := os.Stat(ts.MkAbs(args[1]))
	ts.Check(err)
	if got := strconv.FormatUint(uint64(info.Mode().Perm()), 8); got != args[0] {
		ts.Fatalf("%s has mode %s, want %s", args[1], got, args[0])
	}
}

func TestLiveBarsShareTheScreenWithLines(t *testing.T) {
	var written strings.Builder
	ui := newUI(nil, io.Discard, &written)
	ui.live = true
	first, second := ui.progress("base", 2048), ui.progress("k3s", 4096)
	second.Add(4096)
	second.Done()
	ui.say("between")
	first.Add(2048)
	first.Done()
	ui.say("after")

	screen := vt10x.New(vt10x.WithSize(80, 10))
	_, _ = screen.Write([]byte(strings.ReplaceAll(written.String(), "\n", "\r\n")))
	want := regexp.MustCompile(`^between *\nbase .*2.0 KiB / 2.0 KiB *\nk3s .*4.0 KiB / 4.0 KiB *\nafter\s*$`)
	if !want.MatchString(screen.String()) {
		t.Errorf("the screen shows\n%s", screen)
	}
}

func TestLiveBarEndsHoweverFarItGot(t *testing.T) {
	for _, tc := range []struct{ total, done int64 }{{2048, 2048}, {2048, 1024}, {-1, 1024}} {
		var screen strings.Builder
		ui := newUI(nil, io.Discard, &screen)
		ui.live = true
		bar := ui.progress("Fetching", tc.total)
		bar.Add(tc.done)
		bar.Done()
		if !strings.Contains(screen.String(), "Fetching") {
			t.Errorf("%+v shows %q", tc, screen.String())
		}
	}
}
