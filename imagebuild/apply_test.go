//go:build linux

package imagebuild

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/provision"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// A node that `apply` has changed must have the files of one that was flashed with the new config, on every layout.
func TestDay2AppliedAndFlashedAreAlike(t *testing.T) {
	t.Parallel()
	const (
		key    = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB "
		before = "version: 1\nuser: {ssh-keys: [" + key +
			"old]}\nkernel-args: [old=1]\nconfig-txt: [old=1]\nnetwork: {ignore: [old]}\n" +
			"files: [{path: /etc/old/file, content: x}]\n" +
			"host: {sysctl: {vm.old: 1}, modules: [old], ntp: [old.example], units: [old]}\n" +
			"wifi: {ssid: old, password: hunter2hunter2, country: GB}\n"
		after = "version: 1\nuser: {ssh-keys: [" + key + "new]}\nkernel-args: [new=1]\ntimezone: Europe/Oslo\n" +
			"files: [{path: /etc/new/file, content: y}]\ndrain: {timeout: 1m}\n" +
			"boards: {x86: &new {kernel-args: [board=1], host: {sysctl: {vm.new: 1}}}, rpi4: *new}\n"
	)
	for _, layout := range fixture.Layouts {
		t.Run(string(layout), func(t *testing.T) {
			t.Parallel()
			w, base := newWorkspace(t, before), fixture.Build(t, layout)
			o := w.local(layout, base, "before.img")
			w.build(o)
			root := fixture.Extract(t, o.Output)
			w.write("prole.yaml", []byte(after))
			o = w.local(layout, base, "after.img")
			w.build(o)

			cfg, err := config.Load(w.path("prole.yaml"))
			must(t, err)
			apply := func() (changed []string) {
				node, err := manifest.Parse(read(t, filepath.Join(root, paths.Manifest)))
				must(t, err)
				result, err := provision.Plan(livefs.Tree(root),
					provision.Spec{Target: provision.Running, Config: cfg, Board: o.Board, Node: *node})
				must(t, err)
				for _, c := range result.Changes {
					must(t, livefs.Write(root, c))
					changed = append(changed, c.Path)
				}
				return changed
			}
			apply()
			// Only root can give a file its owner, and so see that it has it.
			if again := apply(); again != nil && os.Geteuid() == 0 {
				t.Errorf("a second apply changes %v", again)
			}
			// The record lists the steps by which each got there.
			out, _ := exec.Command("diff", "--recursive", "--no-dereference", "--exclude=build.json", root,
				fixture.Extract(t, o.Output)).CombinedOutput()
			if len(out) > 0 {
				t.Errorf("the applied one differs from the flashed one:\n%s", out)
			}
		})
	}
}

func TestRunningMachineKeepsItsPast(t *testing.T) {
	t.Parallel()
	w, root := newWorkspace(t, plainConfig), fixture.Extract(t, usedBase(t))
	cfg, err := config.Load(w.path("prole.yaml"))
	must(t, err)
	for _, inPlace := range []*manifest.InPlace{nil, {}} {
		result, err := provision.Plan(livefs.Tree(root), provision.Spec{
			Target: provision.Running, Config: cfg, Board: w.options("rpi4", "").Board,
			Node: manifest.Manifest{Arch: "arm64", Boot: manifest.Boot{Dir: "/boot/firmware"}, InPlace: inPlace},
		})
		must(t, err)
		for _, c := range result.Changes {
			for word := range strings.FieldsSeq(pastFiles[c.Path]) {
				if !strings.Contains(string(c.Data), word) {
					t.Errorf("%s loses %s", c.Path, word)
				}
			}
		}
	}
}
