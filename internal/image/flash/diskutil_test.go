package flash

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/rogpeppe/go-internal/txtar"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// mac answers from the samples, each of which is named by its arguments.
func mac(t *testing.T) diskutil {
	samples, err := txtar.ParseFile("testdata/diskutil.txtar")
	if err != nil {
		t.Fatal(err)
	}
	return diskutil{func(_ context.Context, args ...string) ([]byte, error) {
		for _, f := range samples.Files {
			if f.Name == strings.Join(args, " ") {
				return f.Data, nil
			}
		}
		return nil, errors.New("could not find disk")
	}}
}

func TestMacListsTheRemovableDisks(t *testing.T) {
	disks, err := removable(t.Context(), mac(t))
	var got []string
	for _, d := range disks {
		got = append(got, fmt.Sprintf("%s %s %q %d %q", d.Path, d.node, d.Model, d.Size>>30, d.Labels))
	}
	want := []string{`/dev/disk4 /dev/rdisk4 "Built In SDXC Reader" 32 ["bootfs"]`,
		`/dev/disk5 /dev/rdisk5 "Portable SSD" 1000 ["Work & play"]`}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %q, %v\nwant %q", got, err, want)
	}
}

func TestMacKnowsWhatEachDiskIsUsedFor(t *testing.T) {
	node, err := fs.Stat(fstest.MapFS{"node": {Mode: fs.ModeDevice}}, "node")
	if err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]string{
		"/dev/disk0":   "system disk: it holds /;",
		"/dev/disk4":   "<nil>",
		"/dev/rdisk4":  "<nil>",
		"/dev/disk4s1": "partition or volume of /dev/disk4",
		"/dev/disk5": "mounted at /Volumes/Work & play; if it is the right disk, " +
			"run: diskutil unmountDisk /dev/disk5",
		"/dev/disk6": "partition or volume of /dev/disk5s2",
		"/dev/disk7": "write-protected",
		"/dev/disk9": "cannot tell",
		"/dev/tty":   "neither a disk",
	} {
		d, err := mac(t).describe(t.Context(), path, node)
		if err == nil {
			err = d.refusal(&Image{Size: edge})
		}
		if got := fmt.Sprintf("%v; %s", err, hint.Next(err)); !strings.Contains(got, want) {
			t.Errorf("%s gives %q, want %q", path, got, want)
		}
	}
}

func TestMacStopsAtAnAnswerThatIsNoPlist(t *testing.T) {
	garbled := diskutil{func(context.Context, ...string) ([]byte, error) { return []byte("<plist><dict><key>"), nil }}
	if disks, err := removable(t.Context(), garbled); err == nil {
		t.Errorf("got %v", disks)
	}
}
