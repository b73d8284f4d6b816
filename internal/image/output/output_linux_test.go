package output

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

func TestPrivateAndSparse(t *testing.T) {
	for _, name := range names[:2] {
		path := filepath.Join(t.TempDir(), name)
		must(t, os.WriteFile(path, []byte("older"), 0o644))
		o, _ := start(t, path, 1)
		must(t, o.Commit(t.Context(), sampleUsed, nil))
		info, err := os.Stat(path)
		must(t, err)
		if allocated := info.Sys().(*syscall.Stat_t).Blocks * 512; info.Mode() != 0o600 || allocated > sampleSize/2 {
			t.Errorf("%s has mode %v and takes %d bytes", name, info.Mode(), allocated)
		}
	}
}

func TestChecksumOfAnOddName(t *testing.T) {
	dir, name := t.TempDir(), "a b\\c\nd.zst"
	o, _ := start(t, filepath.Join(dir, name), 1)
	must(t, o.Commit(t.Context(), sampleUsed, nil))
	run(t, dir, "sha256sum", "--strict", "-c", name+".sha256")
}

func TestSpecialFilesAreRefused(t *testing.T) {
	pipe := filepath.Join(t.TempDir(), "pipe")
	must(t, syscall.Mkfifo(pipe, 0o600))
	must(t, os.Symlink(pipe, pipe+".img"))
	for _, path := range []string{pipe, pipe + ".img"} {
		if _, err := Create(path); !strings.Contains(hint.Next(err), "prole-image flash") {
			t.Errorf("%s: got %v, want a hint at flash", path, err)
		}
	}
}

func TestFullDisk(t *testing.T) {
	labtest.Root(t)
	dir := t.TempDir()
	must(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=1m"))
	t.Cleanup(func() { must(t, syscall.Unmount(dir, 0)) })
	for _, name := range names {
		path := filepath.Join(dir, name)
		for _, suffix := range []string{"", ".bmap", ".sha256"} {
			must(t, os.WriteFile(path+suffix, []byte("older"), 0o600))
		}
		before := contents(t, dir)
		o, _ := start(t, path, 1)
		if _, err := o.File().WriteAt(make([]byte, mib), 8*mib); !errors.Is(err, syscall.ENOSPC) {
			t.Fatalf("the disk did not fill: %v", err)
		}
		err := o.Commit(t.Context(), sampleUsed, nil)
		if !errors.Is(err, syscall.ENOSPC) || err.Error() != "write "+path+": no space left on device" ||
			hint.Next(err) == "" {
			t.Errorf("got %v with the hint %q", err, hint.Next(err))
		}
		if !maps.Equal(before, contents(t, dir)) {
			t.Errorf("%s: the directory changed", name)
		}
	}
}
