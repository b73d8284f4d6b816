package imagebuild

import (
	"bytes"
	"math/rand/v2"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lib/download"
)

func TestInspectDecodesOnlyWhatItNeeds(t *testing.T) {
	t.Parallel()
	const layout = fixture.DebianPi
	// Both formats store noise as it is, so its middle can be found in the packed file.
	noise := make([]byte, 6<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	w := newWorkspace(t, plainConfig)
	o := w.local(layout, fixture.Build(t, layout, fixture.File("/srv/noise", string(noise))), "out.img")
	w.build(o)
	want, err := Inspect(t.Context(), o.Output, nil)
	must(t, err)
	never := func(name string, _ int64) download.Bar {
		t.Fatalf("it began to %s", name)
		return nil
	}

	for ending, tool := range map[string]string{".xz": "xz", ".zst": "zstd"} {
		foreign, err := exec.Command(labtest.Tool(t, tool), "-1", "-c", w.path("out.img")).Output()
		must(t, err)
		if got, err := Inspect(t.Context(), w.write("foreign", foreign), nil); !reflect.DeepEqual(got, want) {
			t.Errorf("packed by %s it is %+v, %v", tool, got, err)
		}

		o.Output = w.path("out.img" + ending)
		w.build(o)
		good := read(t, o.Output)
		unread := bytes.Index(good, noise[3<<20:][:64])
		bad := bytes.Clone(good)
		bad[unread] ^= 1
		if got, err := Inspect(t.Context(), w.write("bad", bad), never); !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", ending, got, err)
		}

		// Wherever the damage is, the report is right or there is none.
		rest, failures := unread+5<<19, 0
		for _, at := range []int{40, 200, 1000, 3000, 6000, rest, len(good) - 6000, len(good) - 3000, len(good) - 30} {
			bad := bytes.Clone(good)
			bad[at] ^= 0x10
			got, err := Inspect(t.Context(), w.write("bad", bad), nil)
			if err != nil && strings.Contains(err.Error(), "cut short or damaged") {
				failures++
			} else if !reflect.DeepEqual(got, want) {
				t.Errorf("%s, damaged at byte %d: got %+v, %v", ending, at, got, err)
			}
		}
		if _, err := Inspect(t.Context(), w.write("bad", good[:len(good)-8]), nil); err == nil || failures < 2 {
			t.Errorf("%s: a cut file gives %v, and %d damaged ones fail", ending, err, failures)
		}
	}
}
