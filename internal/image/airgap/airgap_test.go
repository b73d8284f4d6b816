package airgap

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/klauspost/compress/zstd"
)

// saved returns an archive whose index names every platform, and which holds images for arches.
func saved(t *testing.T, arches ...string) []byte {
	t.Helper()
	members := fstest.MapFS{
		"index.json":  {Data: []byte(`{"manifests":[{"platform":{"architecture":"arm64","os":"linux"}}]}`)},
		"blobs/layer": {Data: bytes.Repeat([]byte{1}, 4096)},
	}
	for _, arch := range arches {
		members["blobs/"+arch] = &fstest.MapFile{Data: fmt.Appendf(nil, `{"architecture":%q,"os":"linux"}`, arch)}
	}
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	if err := w.AddFS(members); err != nil {
		t.Fatal(err)
	}
	w.Close()
	return out.Bytes()
}

func TestPlanChecksTheArchitecture(t *testing.T) {
	var gz bytes.Buffer
	w := gzip.NewWriter(&gz)
	_, _ = w.Write(saved(t, "amd64"))
	w.Close()
	z, _ := zstd.NewWriter(nil)
	defer z.Close()

	for name, tc := range map[string]struct {
		data []byte
		want string
	}{
		"right.tar":     {saved(t, "arm64"), ""},
		"both.tar.zst":  {z.EncodeAll(saved(t, "amd64", "arm64"), nil), ""},
		"wrong.tar.gz":  {gz.Bytes(), "holds images for amd64, but the base is arm64"},
		"wrong.tar.zst": {z.EncodeAll(saved(t, "arm"), nil), "holds images for arm,"},
		"unknown.tar":   {saved(t), "cannot tell"},
		"cut.tgz":       {gz.Bytes()[:gz.Len()/2], "read image archive"},
		"page.tar":      {[]byte("<html>Not Found</html>"), "read image archive"},
		"images.zip":    {saved(t, "arm64"), "would not import"},
	} {
		archive := filepath.Join(t.TempDir(), name)
		if err := os.WriteFile(archive, tc.data, 0o644); err != nil {
			t.Fatal(err)
		}
		changes, warnings, err := Plan(t.Context(), []string{archive}, "arm64")
		got := strings.Join(warnings, "")
		if err != nil {
			got = err.Error()
		} else if changes[0].Path != "/usr/local/share/prole/images/"+name {
			t.Errorf("%s is staged at %s", name, changes[0].Path)
		}
		if !strings.Contains(got, tc.want) || tc.want == "" && got != "" {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}
