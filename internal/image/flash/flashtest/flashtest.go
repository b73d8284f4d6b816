// Package flashtest makes the only targets that tests may flash: files full of
// old data, and loop devices of their own.
package flashtest

import (
	"crypto/rand"
	"hash/crc32"
	"io"
	mathrand "math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
)

// Noise returns a new file of random bytes.
func Noise(t testing.TB, size int64) string {
	t.Helper()
	f, err := os.Create(filepath.Join(t.TempDir(), "card"))
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	var seed [32]byte
	_, _ = rand.Read(seed[:]) // documented never to fail
	if _, err := io.CopyN(f, mathrand.NewChaCha8(seed), size); err != nil {
		t.Fatal(err)
	}
	return f.Name()
}

// Loop attaches a file to a free loop device until the test ends. options are for losetup.
func Loop(t testing.TB, file string, options ...string) string {
	t.Helper()
	labtest.Root(t)
	if _, err := os.Stat("/dev/loop-control"); err != nil {
		labtest.Lacking(t, "loop devices")
	}
	device := Run(t, "losetup", append(options, "--find", "--show", file)...)
	t.Cleanup(func() { Run(t, "losetup", "--detach", device) })
	return device
}

// Run returns what a tool prints, and ends the test if it fails.
func Run(t testing.TB, tool string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.Command(labtest.Tool(t, tool), args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s %s: %v\n%s%s", tool, strings.Join(args, " "), err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// Guard notes the content of a file. The function that it returns fails the test if that has changed.
func Guard(t testing.TB, file string) (check func()) {
	t.Helper()
	sum := func() uint32 {
		f, err := os.Open(file)
		if err != nil {
			t.Fatal(err)
		}
		defer f.Close()
		h := crc32.NewIEEE()
		if _, err := io.Copy(h, f); err != nil {
			t.Fatal(err)
		}
		return h.Sum32()
	}
	before := sum()
	return func() {
		t.Helper()
		if sum() != before {
			t.Errorf("%s has changed", file)
		}
	}
}
