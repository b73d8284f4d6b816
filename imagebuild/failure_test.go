package imagebuild

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lab/site"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project"
)

const older = "an older image"

// wantOnlyOlder checks that the output's directory is as it was before the build.
func wantOnlyOlder(t *testing.T, output string) {
	t.Helper()
	if entries, _ := os.ReadDir(filepath.Dir(output)); len(entries) != 1 || string(read(t, output)) != older {
		t.Errorf("the older output is changed, or not alone: %v", entries)
	}
}

func olderOutput(t *testing.T) string {
	output := filepath.Join(t.TempDir(), "out.img")
	must(t, os.WriteFile(output, []byte(older), 0o600))
	return output
}

func TestFailureKeepsTheOlderOutput(t *testing.T) {
	t.Parallel()
	const layout = fixture.DebianPi
	good := fixture.Build(t, layout)
	faultyK3s := func(fault site.Fault) func(*workspace, *Options) {
		return func(w *workspace, o *Options) {
			w.publishK3s(oldK3s)
			w.site.Fail("k3s-arm64", fault, site.Always)
			o.K3s = ""
		}
	}
	withConfig := func(text string) func(*workspace, *Options) {
		return func(w *workspace, _ *Options) { w.write("prole.yaml", []byte("version: 1\n"+text+"\n")) }
	}
	for name, tc := range map[string]struct {
		spoil func(*workspace, *Options)
		want  string
		code  int
	}{
		"base is a web page": {func(w *workspace, o *Options) {
			o.Base = w.write("b.img", []byte("<!DOCTYPE html><p>Log in"))
		}, "b.img", 1},
		"base is cut": {
			func(w *workspace, o *Options) { o.Base = w.write("b.img", read(w.t, good)[:40<<20]) }, "b.img", 1,
		},
		"base of another board": {
			func(w *workspace, o *Options) {
				o.Base = fixture.Build(w.t, fixture.DebianX86)
			}, "is for amd64, which rpi4 cannot run", 1,
		},
		"base was a node": {func(w *workspace, o *Options) {
			o.Base = fixture.Build(w.t, layout, fixture.File("/var/lib/prole/card.json", "{}"))
		}, "booted as a cluster node", 1},
		"k3s of another userland": {func(w *workspace, _ *Options) {
			w.write("k3s", program("arm", ""))
		}, "is for arm, but the base needs arm64", 1},
		"k3s is a script": {
			func(w *workspace, _ *Options) { w.write("k3s", []byte("#!/bin/sh\n")) }, "a script", 1,
		},
		"k3s download is cut":     {faultyK3s(site.Cut), "k3s-arm64", 1},
		"k3s download is a page":  {faultyK3s(site.HTML), "k3s-arm64", 1},
		"k3s download is corrupt": {faultyK3s(site.Corrupt), "k3s-arm64", 1},
		"user is a system one": {func(w *workspace, o *Options) {
			o.Base = fixture.Build(w.t, layout,
				fixture.File("/etc/passwd", "root:x:0:0::/root:/bin/sh\nada:x:107:107::/:/bin/false\n"))
		}, "system account", 2},
		"file of nobody's": {
			withConfig("files: [{path: /srv/x, content: x, owner: ghost}]"), `no user "ghost"`, 2,
		},
		"file over a unit": {
			withConfig("files: [{path: /etc/systemd/system/k3s.service, content: x}]"), "writes that file itself", 2,
		},
		"file over a directory": {withConfig("files: [{path: /etc/ssh, content: x}]"), "is a directory", 1},
		"secret file on FAT":    {withConfig(`files: [{path: /boot/firmware/x, content: x, mode: "0600"}]`), "FAT", 2},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorkspace(t, plainConfig)
			o := w.local(layout, good, "")
			o.Output = olderOutput(t)
			tc.spoil(w, &o)
			if _, err := w.try(o); hint.ExitCode(err) != tc.code || !strings.Contains(err.Error(), tc.want) {
				t.Errorf("got %v with status %d, want %q with %d", err, hint.ExitCode(err), tc.want, tc.code)
			}
			wantOnlyOlder(t, o.Output)
		})
	}
}

// cancelAt cancels a build when it logs a line with a word in it.
type cancelAt struct {
	word   string
	cancel func()
}

func (c cancelAt) Write(line []byte) (int, error) {
	if strings.Contains(string(line), c.word) {
		c.cancel()
	}
	return len(line), nil
}

func TestInterruptLeavesNothing(t *testing.T) {
	t.Parallel()
	const layout = fixture.DebianPi
	w := newWorkspace(t, plainConfig)
	o := w.local(layout, fixture.Build(t, layout), "")
	o.Output = olderOutput(t)
	var err error
	o.Project, err = project.Start(w.path("prole.yaml"), nil)
	must(t, err)
	o.Cache, err = download.OpenCache(w.cache)
	must(t, err)
	defer o.Cache.Close()
	for _, stage := range []string{"Reading", "Writing"} {
		ctx, cancel := context.WithCancel(t.Context())
		o.Log = cancelAt{stage, cancel}
		if _, err := Build(ctx, o); !errors.Is(err, context.Canceled) {
			t.Errorf("%s: got %v", stage, err)
		}
		cancel()
		wantOnlyOlder(t, o.Output)
	}
}

func TestOutputThatIsAnInputIsRefused(t *testing.T) {
	t.Parallel()
	w := newWorkspace(t, plainConfig+"files: [{path: /srv/x, source: x.bmap}]\n")
	w.write("x.bmap", nil)
	o := w.local(fixture.DebianPi, w.write("base.img", []byte("never opened")), "")
	must(t, os.Symlink(o.Base, w.path("soft")))
	must(t, os.Link(o.Base, w.path("hard")))
	must(t, os.Symlink(w.dir, w.path("here")))
	for _, name := range []string{
		"base.img", "soft", "hard", "k3s", "prole.yaml", "prole.key", "here/prole.key", "prole.lock", "x",
	} {
		o.Output = w.path(name)
		if _, err := w.try(o); hint.ExitCode(err) != 2 || !strings.Contains(err.Error(), "which this build reads") {
			t.Errorf("-o %s: %v", name, err)
		}
	}
}

func TestDryRunPlansTheSameAndWritesNothing(t *testing.T) {
	t.Parallel()
	const layout = fixture.UbuntuPi2604
	w := newWorkspace(t, plainConfig)
	o := w.local(layout, fixture.Build(t, layout), "out.img")
	planned := func() (lines []string) {
		for _, c := range w.build(o).Changes {
			lines = append(lines, string(c.Op)+" "+c.Path)
		}
		return lines
	}
	o.DryRun = true
	dry := planned()
	if entries, _ := os.ReadDir(w.dir); len(entries) != 2 {
		t.Errorf("beside the config and k3s there is now %v", entries)
	}
	o.DryRun = false
	if done := planned(); !slices.Equal(dry, done) {
		t.Errorf("the dry run planned\n%q\nand the build\n%q", dry, done)
	}
}
