// Package labtest is how a test asks for what it needs from the machine.
// A missing need skips the test, except in CI, where it fails it.
package labtest

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// Lacking ends a test for want of something that CI must have. It also notes
// the lack in the file that PROLE_SKIP_LOG names, for `make test` to sum up.
func Lacking(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatalf("needs %s, and CI may skip nothing", what)
	}
	if log := os.Getenv("PROLE_SKIP_LOG"); log != "" {
		if f, err := os.OpenFile(log, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644); err == nil {
			_, _ = fmt.Fprintln(f, what)
			_ = f.Close()
		}
	}
	t.Skipf("needs %s", what)
}

// Tool returns the path of an outside program. It also looks in the sbin
// directories, which an ordinary user's PATH lacks.
func Tool(t testing.TB, name string) string {
	t.Helper()
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	Lacking(t, name)
	return ""
}

// Root ends the test unless it runs as root.
func Root(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Lacking(t, "root")
	}
}

// RepoRoot returns the directory that holds go.mod.
func RepoRoot(t testing.TB) string {
	t.Helper()
	dir, err := os.Getwd()
	if err != nil {
		t.Fatal(err)
	}
	for {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir
		}
		if dir == filepath.Dir(dir) {
			t.Fatal("no go.mod above the working directory")
		}
		dir = filepath.Dir(dir)
	}
}

// Shared returns the path of a file in the optional directory of third-party
// samples beside the checkout. Where that is absent the test is skipped, in CI too.
func Shared(t testing.TB, name string) string {
	t.Helper()
	dir := filepath.Join(RepoRoot(t), "..", "shared")
	if _, err := os.Stat(dir); err != nil {
		t.Skip("needs ../shared")
	}
	return filepath.Join(dir, name)
}
