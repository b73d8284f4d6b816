package boards

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

func TestEveryEntryIsComplete(t *testing.T) {
	for _, b := range All() {
		base, err := b.Base(b.DefaultBase)
		if err != nil || base.Arch != b.Arch {
			t.Errorf("%s: default base is %+v, %v", b.Name, base, err)
		}
		if !slices.Contains(b.KernelArgs, "cgroup_enable=memory") || !slices.Contains(b.KernelArgs, "cgroup_memory=1") {
			t.Errorf("%s: kernel args are %q", b.Name, b.KernelArgs)
		}
		if (b.Boot == BootPi) != (len(b.Filters) > 0) {
			t.Errorf("%s: boot style %q has filters %q", b.Name, b.Boot, b.Filters)
		}
	}
	seen := map[string]bool{}
	for _, base := range load().Bases {
		key := base.Name + " " + string(base.Boot)
		if seen[key] || !strings.HasPrefix(base.Index, "https://") || !strings.HasSuffix(base.Index, "/") {
			t.Errorf("%s is listed twice, or has the bad index %q", key, base.Index)
		}
		seen[key] = true
		for _, pattern := range []string{base.Release, base.File} {
			if _, err := regexp.Compile(pattern); err != nil {
				t.Errorf("%s: %v", key, err)
			}
		}
	}
}

func TestUnknownBoardSuggestsTheNearest(t *testing.T) {
	for typed, want := range map[string]string{
		"pi4": "did you mean rpi4?", "raspberrypi5": "did you mean rpi5?", "x86_64": "did you mean x86?",
		"beagle": "the boards are rpi3", "": "the boards are rpi3",
	} {
		_, err := Lookup(typed)
		if hint.ExitCode(err) != 2 || !strings.HasPrefix(hint.Next(err), want) {
			t.Errorf("Lookup(%q): %v; hint %q, want %q", typed, err, hint.Next(err), want)
		}
	}
}

func TestBaseDependsOnTheBoard(t *testing.T) {
	pi, _ := Lookup("RPi4")
	pc, _ := Lookup("x86")
	onPi, _ := pi.Base("ubuntu-24.04")
	onPC, _ := pc.Base("ubuntu-24.04")
	if onPi.Arch != "arm64" || onPC.Arch != "amd64" {
		t.Errorf("ubuntu-24.04 is %q on a Pi and %q on a PC", onPi.Arch, onPC.Arch)
	}
	if _, err := pc.Base("raspios-trixie"); hint.ExitCode(err) != 2 {
		t.Errorf("a Pi base on x86: %v", err)
	}
	if _, err := pi.Base("trixie"); !strings.HasPrefix(hint.Next(err), "did you mean raspios-trixie?") {
		t.Errorf("hint is %q", hint.Next(err))
	}
}
