//go:build !embednode

package nodebin

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

func TestFromADirectory(t *testing.T) {
	dir, binary := t.TempDir(), fixture.ELF("arm64")
	t.Setenv(DirEnv, dir)
	for _, arch := range []string{"arm64", "amd64"} {
		if err := os.WriteFile(filepath.Join(dir, "prole-firstboot-"+arch), binary, 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if got, err := Get(t.Context(), "arm64", nil, io.Discard); !bytes.Equal(got, binary) {
		t.Errorf("got %q, %v", got, err)
	}
	for arch, want := range map[string]string{"amd64": "not a Linux program for amd64", "arm": "prole-firstboot-arm"} {
		if _, err := Get(t.Context(), arch, nil, io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", arch, err, want)
		}
	}
}

func TestWithoutGoTheErrorSaysWhatToDo(t *testing.T) {
	t.Setenv(DirEnv, "")
	t.Setenv("PATH", t.TempDir())
	if _, err := Get(t.Context(), "arm64", nil, io.Discard); !strings.Contains(hint.Next(err), DirEnv) {
		t.Errorf("got %v", err)
	}
}
