package project

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/config"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T, dir string) *Project {
	t.Helper()
	p, err := Start(filepath.Join(dir, DefaultConfig), &config.Starter{})
	must(t, err)
	return p
}

func TestNothingIsWrittenBeforeSave(t *testing.T) {
	dir := t.TempDir()
	p := start(t, dir)
	if entries, _ := os.ReadDir(dir); len(entries) > 0 {
		t.Fatalf("Start wrote %v", entries)
	}
	must(t, p.Save(io.Discard))
	if entries, _ := os.ReadDir(dir); len(entries) != len(p.Files()) {
		t.Errorf("Save wrote %v", entries)
	}
	again, err := Open(p.ConfigPath)
	must(t, err)
	if again.Key.Fingerprint() != p.Key.Fingerprint() || again.Lock.Key != p.Key.Fingerprint() {
		t.Error("the key is not the one that was saved")
	}
}

func TestTwoFirstBuildsShareOneKey(t *testing.T) {
	dir := t.TempDir()
	first, second := start(t, dir), start(t, dir)
	must(t, first.Save(io.Discard))
	var log strings.Builder
	must(t, second.Save(&log))
	if first.Key.Fingerprint() != second.Key.Fingerprint() || log.Len() > 0 {
		t.Errorf("the second has its own key, or says %q", log.String())
	}
}

func TestLockedKeyMustBeThere(t *testing.T) {
	p, other := start(t, t.TempDir()), start(t, t.TempDir())
	must(t, p.Save(io.Discard))
	for want, spoil := range map[string]func() error{
		"is missing": func() error { return os.Remove(p.KeyPath()) },
		"is the key": func() error { return os.WriteFile(p.KeyPath(), other.Key.PEM(), 0o600) },
		"read ":      func() error { return os.WriteFile(p.KeyPath(), nil, 0o600) },
	} {
		must(t, spoil())
		if _, err := Start(p.ConfigPath, nil); err == nil || !strings.Contains(err.Error(), want) ||
			hint.Next(err) == "" {
			t.Errorf("got %v, want %q and a hint", err, want)
		}
	}
}

func TestOpenMakesNoKey(t *testing.T) {
	path := filepath.Join(t.TempDir(), DefaultConfig)
	must(t, WriteConfig(path, config.Template(config.Starter{})))
	if _, err := Open(path); err == nil || !strings.Contains(err.Error(), KeyFile) {
		t.Errorf("got %v", err)
	}
}
