package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/labtest"
)

func TestDpkgOrdersVersionsAsTheyWereMade(t *testing.T) {
	dpkg := labtest.Tool(t, "dpkg")
	versions := []string{
		"1a2b3c4", "1a2b3c4-dirty", "v0.1.0-rc.1", "v0.1.0-rc.1-3-gabc1234", "v0.1.0-rc.2",
		"v0.1.0", "v0.1.0-2-gfff1234", "v0.1.0-2-gfff1234-dirty", "v0.1.0-10-g0001234", "v0.1.1",
		"v0.1.1-dirty", "0.10.0",
	}
	for i, version := range versions[1:] {
		older, newer := debianVersion(versions[i]), debianVersion(version)
		if out, err := exec.Command(dpkg, "--compare-versions", older, "lt", newer).CombinedOutput(); err != nil ||
			len(out) > 0 {
			t.Errorf("%s is not before %s: %s", older, newer, out)
		}
	}
}

// The .tar.gz and the .deb are installed and run in internal/lab/e2e.
func TestZipUnpacks(t *testing.T) {
	unzip, dir := labtest.Tool(t, "unzip"), t.TempDir()
	files := tree{"prole-image.exe": []byte("MZ"), "docs/node.md": []byte(strings.Repeat("text\n", 100))}
	data, err := zipped("top", files, time.Unix(1800000000, 0))
	if err != nil {
		t.Fatal(err)
	}
	archive := filepath.Join(dir, "a.zip")
	if err := os.WriteFile(archive, data, 0o644); err != nil {
		t.Fatal(err)
	}
	if out, err := exec.Command(unzip, archive, "-d", dir).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	for name, want := range files {
		if got, err := os.ReadFile(filepath.Join(dir, "top", name)); string(got) != string(want) {
			t.Errorf("%s holds %q (%v)", name, got, err)
		}
	}
}
