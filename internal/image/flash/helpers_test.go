//go:build linux

package flash

import (
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/image/disk"
	"github.com/prole-image/prole-image/internal/image/flash/flashtest"
	"github.com/prole-image/prole-image/internal/image/output"
	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/sparse"
)

const (
	mib = 1 << 20
	// cardSize holds any fixture that these tests use.
	cardSize = 128 * mib
)

// payload is a file of the image: random bytes, and zeros that are no hole.
var payload = func() string {
	data := make([]byte, 9*mib)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data[:5*mib])
	return string(data)
}()

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newImage(t *testing.T, layout fixture.Layout) string {
	t.Helper()
	return fixture.Build(t, layout, fixture.File("/payload", payload))
}

// packed returns a raw image as the builder would write it under this name.
func packed(t *testing.T, raw, name string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	out, err := output.Create(path)
	must(t, err)
	_, err = out.File().Write(content(t, raw))
	must(t, err)
	// This block map would ruin whatever believed it.
	must(t, out.Commit(t.Context(), []sparse.Range{{Length: 1}}, nil))
	return path
}

func content(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

func writeAt(t *testing.T, path string, p []byte, at int64) {
	t.Helper()
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	must(t, err)
	_, err = f.WriteAt(p, at)
	must(t, errors.Join(err, f.Close()))
}

func partitions(t *testing.T, path string) []disk.Partition {
	t.Helper()
	f, err := os.Open(path)
	must(t, err)
	defer f.Close()
	size, err := f.Seek(0, io.SeekEnd)
	must(t, err)
	found, err := disk.Contents(io.NewSectionReader(f, 0, size))
	must(t, err)
	return found
}

func openImage(t *testing.T, path string) *Image {
	t.Helper()
	image, err := OpenImage(t.Context(), path, nil)
	must(t, err)
	t.Cleanup(func() { _ = image.Close() })
	return image
}

func openAll(t *testing.T, image *Image, paths ...string) []*Target {
	t.Helper()
	targets, refusals := OpenTargets(t.Context(), image, paths, false)
	must(t, errors.Join(refusals...))
	for _, target := range targets {
		t.Cleanup(func() { _ = target.Close() })
	}
	return targets
}

// flashOnto writes and verifies, and wants that to work.
func flashOnto(t *testing.T, path, device string) {
	t.Helper()
	image := openImage(t, path)
	targets := openAll(t, image, device)
	must(t, Write(t.Context(), image, targets, Options{})[0])
	must(t, targets[0].Close())
}

// wantFlashed has the real tools check a card.
func wantFlashed(t *testing.T, card string) {
	t.Helper()
	fixture.Fsck(t, card)
	if string(content(t, filepath.Join(fixture.Extract(t, card), "payload"))) != payload {
		t.Error("the payload is not what the image has")
	}
}

// wantNoTable wants a card to be one that nothing would mount or boot.
func wantNoTable(t *testing.T, card string) {
	t.Helper()
	if found := flashtest.Run(t, "wipefs", "--no-act", card); found != "" {
		t.Errorf("%s has signatures:\n%s", card, found)
	}
}

// wantError wants each text in the error or in its next step, which it must have.
func wantError(t *testing.T, err error, wants ...string) {
	t.Helper()
	if err == nil || hint.Next(err) == "" {
		t.Fatalf("got %v, want an error with a next step that says %q", err, wants)
	}
	for _, want := range wants {
		if text := err.Error() + "\n" + hint.Next(err); !strings.Contains(text, want) {
			t.Errorf("the error lacks %q:\n%s", want, text)
		}
	}
}
