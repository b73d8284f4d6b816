package sparse

import (
	"bytes"
	"go/build"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestDataHoldsEveryUnsyncedByte(t *testing.T) {
	const size = 8 << 20
	f, err := os.Create(filepath.Join(t.TempDir(), "image"))
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	want, got := make([]byte, size), make([]byte, size)
	for _, at := range []int64{5, 3<<20 - 2, size - 4} {
		copy(want[at:], "data")
		if _, err := f.WriteAt([]byte("data"), at); err != nil {
			t.Fatal(err)
		}
	}
	for start, end := range Data(f, 0, size) {
		if _, err := f.ReadAt(got[start:end], start); err != nil {
			t.Fatal(err)
		}
	}
	if !bytes.Equal(got, want) {
		t.Error("data was taken for a hole")
	}
}

func TestMacOSIsNotAskedForHoles(t *testing.T) {
	macOS := build.Default
	macOS.GOOS = "darwin"
	pkg, err := macOS.ImportDir(".", 0)
	if err != nil || !slices.Equal(pkg.GoFiles, []string{"sparse.go", "sparse_other.go"}) {
		t.Errorf("macOS gets %v, %v", pkg.GoFiles, err)
	}
}
