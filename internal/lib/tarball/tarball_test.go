package tarball

import (
	"bytes"
	"compress/gzip"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func sample(t testing.TB, name string) []byte {
	var file bytes.Buffer
	p := NewWriter(&file, "header.json", 7)
	p.Bytes(name, []byte("content"), 0o600)
	if err := p.Close(); err != nil {
		t.Fatal(err)
	}
	return file.Bytes()
}

func TestOnlyAWholeFileIsRead(t *testing.T) {
	whole, dir := sample(t, "a/b"), t.TempDir()
	header, names, err := Read[int](bytes.NewReader(whole), "header.json", dir)
	content, _ := os.ReadFile(filepath.Join(dir, "a/b"))
	if err != nil || header != 7 || !slices.Equal(names, []string{"a/b"}) || string(content) != "content" {
		t.Fatalf("read %d, %v and %q: %v", header, names, content, err)
	}
	for size := range whole {
		if _, _, err := Read[int](bytes.NewReader(whole[:size]), "header.json", ""); err == nil {
			t.Errorf("the first %d of %d bytes pass", size, len(whole))
		}
	}
	for _, name := range []string{"../out", "/out", "a/../../out"} {
		_, _, err := Read[int](bytes.NewReader(sample(t, name)), "header.json", filepath.Join(dir, "a"))
		if err == nil {
			t.Errorf("the entry %s passes", name)
		}
	}
}

func TestAFileThatLacksAPartIsNotEnded(t *testing.T) {
	var file bytes.Buffer
	p := NewWriter(&file, "header.json", 7)
	if p.Local("gone", filepath.Join(t.TempDir(), "gone")); p.Close() == nil {
		t.Error("it closes")
	}
	if _, _, err := Read[int](&file, "header.json", ""); err == nil {
		t.Error("it is read")
	}
}

// The input is the tar file inside, since a change to gzip's bytes would only fail its checksum.
func FuzzRead(f *testing.F) {
	z, _ := gzip.NewReader(bytes.NewReader(sample(f, "a/b")))
	seed, _ := io.ReadAll(z)
	f.Add(seed)
	packer, _ := gzip.NewWriterLevel(nil, gzip.NoCompression)
	f.Fuzz(func(t *testing.T, data []byte) {
		var file bytes.Buffer
		packer.Reset(&file)
		_, _ = packer.Write(data)
		_ = packer.Close()
		_, names, _ := Read[int](&file, "header.json", "")
		for _, name := range names {
			if !strings.HasPrefix(filepath.Join("/dir", name)+"/", "/dir/") {
				t.Errorf("the entry %q passes", name)
			}
		}
	})
}
