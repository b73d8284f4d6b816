package imagebuild

import (
	"errors"
	"maps"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/image/flash"
	"github.com/prole-image/prole-image/internal/image/flash/flashtest"
	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// flashAs returns a card for each name, all written at once.
func flashAs(t *testing.T, path string, names ...string) (cards []string) {
	t.Helper()
	image, err := flash.OpenImage(t.Context(), path, nil)
	must(t, err)
	defer image.Close()
	must(t, image.CheckNameable())
	for range names {
		cards = append(cards, flashtest.Noise(t, image.Size))
	}
	targets, refusals := flash.OpenTargets(t.Context(), image, cards, false)
	must(t, errors.Join(refusals...))
	for i, target := range targets {
		target.Name = names[i]
		defer target.Close()
	}
	must(t, errors.Join(flash.Write(t.Context(), image, targets, flash.Options{})...))
	return cards
}

func nameOn(t *testing.T, card string) string {
	t.Helper()
	fixture.Fsck(t, card)
	return strings.TrimSpace(contents(t, card)[paths.Name])
}

func TestEveryLayoutTakesAName(t *testing.T) {
	t.Parallel()
	for i, layout := range fixture.Layouts {
		w := newWorkspace(t, plainConfig)
		o := w.local(layout, fixture.Build(t, layout), []string{"out.img", "out.img.zst", "out.img.xz"}[i%3])
		w.build(o)
		if got := nameOn(t, flashAs(t, o.Output, "pi3")[0]); got != "pi3" {
			t.Errorf("%s from %s is named %q", layout, o.Output, got)
		}
	}
}

func TestANameStaysOnItsCard(t *testing.T) {
	t.Parallel()
	w, longest := newWorkspace(t, plainConfig), strings.Repeat("n", 63)
	o := w.local(fixture.RaspiOSTrixie, fixture.Build(t, fixture.RaspiOSTrixie), "out.img")
	w.build(o)
	cards := flashAs(t, o.Output, longest, "pi4")
	want := contents(t, o.Output)
	want[paths.Name] = longest + "\n"
	if !maps.Equal(contents(t, cards[0]), want) || nameOn(t, cards[1]) != "pi4" {
		t.Error("the cards are not the image with a name each")
	}
	copies := flashAs(t, cards[0], "", "pi5")
	o.Base = cards[0]
	w.build(o)
	for card, want := range map[string]string{copies[0]: "", copies[1]: "pi5", o.Output: ""} {
		if got := nameOn(t, card); got != want {
			t.Errorf("what was made from a named card is named %q, want %q", got, want)
		}
	}
}

func TestImagesThatTakeNoName(t *testing.T) {
	t.Parallel()
	blank := fixture.File(paths.Name, strings.Repeat(" ", paths.NameSize))
	for want, files := range map[string][]fixture.Option{
		"no node program that reads one": {fixture.File(paths.Manifest, "version: 1\n")},
		"has been edited":                {fixture.File(paths.Name, "pi3\n")},
		"a copy of a node's boot disk":   {blank, fixture.File(paths.BootDiskDir+"/card.json", "{}")},
	} {
		image, err := flash.OpenImage(t.Context(), fixture.Build(t, fixture.RaspiOSTrixie, files...), nil)
		must(t, err)
		if err := image.CheckNameable(); err == nil || !strings.Contains(err.Error(), want) || hint.Next(err) == "" {
			t.Errorf("got %v, want %q and a next step", err, want)
		}
		must(t, image.Close())
	}
}
