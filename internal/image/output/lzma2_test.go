package output

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/mikelolasagasti/xz"

	"github.com/prole-image/prole-image/internal/lib/sparse"
)

// Zeros, noise and text are each encoded their own way; any order of them must decode, also as a base of a later build.
func TestMixedContentSurvivesXZ(t *testing.T) {
	t.Parallel()
	source := rand.NewChaCha8([32]byte{})
	r := rand.New(source)
	var image []byte
	for len(image) < 5*mib {
		part := make([]byte, r.IntN(3*segmentSize))
		switch r.IntN(5) {
		case 0, 1:
			_, _ = source.Read(part)
		case 2:
			copy(part, bytes.Repeat([]byte("some text "), len(part)/10))
		}
		image = append(image, part...)
	}
	dir := t.TempDir()
	path := filepath.Join(dir, "x.xz")
	o, err := Create(path)
	must(t, err)
	_, err = o.File().Write(image)
	must(t, err)
	must(t, o.Commit(t.Context(), []sparse.Range{{Length: 1}}, nil))
	if run(t, dir, "xz", "-dc", path) != string(image) {
		t.Error("xz decodes other bytes")
	}
	packed, err := os.ReadFile(path)
	must(t, err)
	decoder, err := xz.NewReader(bytes.NewReader(packed), 0)
	must(t, err)
	if got, err := io.ReadAll(decoder); err != nil || !bytes.Equal(got, image) {
		t.Errorf("the Go decoder gives other bytes: %v", err)
	}
}
