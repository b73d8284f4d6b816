package nodebin

import (
	"archive/zip"
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"testing"
	"testing/fstest"
)

func TestSourceMustBeWhatWasInstalled(t *testing.T) {
	const goMod = "module example.com/prole\n"
	module := debug.Module{
		Path: "example.com/prole", Version: "v1.0.0", Sum: "h1:cLbWwMO3dLSzqsgntCUDIwfjTFLGxMdoLIu8lTb4L60=",
	}
	var zipped bytes.Buffer
	archive, proxy := zip.NewWriter(&zipped), t.TempDir()
	file, err := archive.Create("example.com/prole@v1.0.0/go.mod")
	if err != nil {
		t.Fatal(err)
	}
	_, err = file.Write([]byte(goMod))
	if err := errors.Join(
		err,
		archive.Close(),
		os.CopyFS(filepath.Join(proxy, module.Path, "@v"), fstest.MapFS{
			"v1.0.0.info": {Data: []byte(`{"Version": "v1.0.0"}`)},
			"v1.0.0.mod":  {Data: []byte(goMod)},
			"v1.0.0.zip":  {Data: zipped.Bytes()},
		}),
	); err != nil {
		t.Fatal(err)
	}
	t.Setenv("GOPROXY", "file://"+filepath.ToSlash(proxy))
	t.Setenv("GOMODCACHE", t.TempDir())
	t.Setenv("GOFLAGS", "-modcacherw")

	dir, err := source(t.Context(), module)
	if err != nil {
		t.Fatal(err)
	}
	if got, err := os.ReadFile(filepath.Join(dir, "go.mod")); string(got) != goMod {
		t.Errorf("%s has %q (%v)", dir, got, err)
	}
	for want, other := range map[string]debug.Module{
		"has changed since it was installed": {Path: module.Path, Version: module.Version, Sum: "h1:other"},
		"v1.0.1.info":                        {Path: module.Path, Version: "v1.0.1", Sum: module.Sum},
	} {
		if _, err := source(t.Context(), other); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestCheckoutIsTheModuleRoot(t *testing.T) {
	dir, err := checkout()
	if _, missing := os.Stat(filepath.Join(dir, "go.mod")); err != nil || missing != nil {
		t.Errorf("got %q, %v", dir, err)
	}
}
