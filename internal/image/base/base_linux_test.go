package base

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/sparse"
)

func extents(f *os.File) (list string, total int64) {
	info, _ := f.Stat()
	for start, end := range sparse.Data(f, 0, info.Size()) {
		list += fmt.Sprint(start, "-", end, " ")
		total += end - start
	}
	return list, total
}

func TestHolesDoNotDependOnTheContainer(t *testing.T) {
	want, seen := image(1), map[string]string{}
	for _, name := range []string{"xz filters", "zstd", "qcow2 zlib"} {
		path, cache := pack(t, want, containers[name]), newCache(t)
		for _, build := range []string{"first", "next"} {
			dst, _ := mustCopy(t, path, cache, want)
			list, total := extents(dst)
			seen[list] = name + ", " + build
			if total > int64(len(want))/10 {
				t.Errorf("%s: %d bytes are allocated", seen[list], total)
			}
		}
	}
	if len(seen) != 1 {
		t.Errorf("the extents differ: %q", seen)
	}
}

// mounted mounts something in a namespace that only the calling test's thread is in.
func mounted(t *testing.T, args ...string) string {
	t.Helper()
	labtest.Root(t)
	runtime.LockOSThread() // never unlocked, so the thread ends with the test
	if err := syscall.Unshare(syscall.CLONE_NEWNS); err != nil {
		t.Fatal(err)
	}
	if err := syscall.Mount("", "/", "", syscall.MS_REC|syscall.MS_PRIVATE, ""); err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	if out, err := exec.Command(labtest.Tool(t, "mount"), append(args, dir)...).CombinedOutput(); err != nil {
		t.Fatalf("mount: %v\n%s", err, out)
	}
	t.Cleanup(func() { _ = syscall.Unmount(dir, syscall.MNT_DETACH) })
	return dir
}

func TestFullDisk(t *testing.T) {
	small := mounted(t, "-t", "tmpfs", "-o", "size=32k", "tmpfs")
	check := func(name string, err error) {
		t.Helper()
		if !errors.Is(err, syscall.ENOSPC) || !strings.Contains(err.Error(), small) ||
			!strings.Contains(hint.Next(err), "free space") {
			t.Errorf("%s: got %v; hint %q", name, err, hint.Next(err))
		}
	}
	for _, name := range []string{"raw", "xz blocks", "zstd", "qcow2"} {
		path := pack(t, image(1), containers[name])
		dst, err := os.Create(filepath.Join(small, "out"))
		if err != nil {
			t.Fatal(err)
		}
		check(name, copyTo(t.Context(), dst, path, newCache(t), &bar{}))
		if err := errors.Join(dst.Close(), os.Remove(dst.Name())); err != nil {
			t.Fatal(err)
		}
		if name == "raw" {
			continue
		}
		cache, _ := download.OpenCache(small)
		check(name+", cache", copyTo(t.Context(), output(t), path, cache, &bar{}))
		if items, _ := cache.List(); cache.Close() != nil || len(items) > 0 {
			t.Errorf("%s: the cache holds %+v", name, items)
		}
	}
}

func TestBlocksAreSharedWhereTheFilesystemCan(t *testing.T) {
	labtest.Root(t)
	volume := output(t)
	if err := volume.Truncate(320 << 20); err != nil {
		t.Fatal(err)
	}
	mkfs := exec.Command(labtest.Tool(t, "mkfs.xfs"), "-qf", "-m", "reflink=1", volume.Name())
	if out, err := mkfs.CombinedOutput(); err != nil {
		t.Fatalf("mkfs.xfs: %v\n%s", err, out)
	}
	dir := mounted(t, "-o", "loop", volume.Name())
	cache, _ := download.OpenCache(dir)
	defer cache.Close()
	want := image(1)
	path := pack(t, want, xzBlocks)
	for _, build := range []string{"first", "next"} {
		dst, err := os.Create(filepath.Join(dir, build))
		if err != nil {
			t.Fatal(err)
		}
		defer dst.Close()
		err = copyTo(t.Context(), dst, path, cache, &bar{})
		if got, _ := os.ReadFile(dst.Name()); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("%s build: the copy differs: %v", build, err)
		}
		out, err := exec.Command(labtest.Tool(t, "filefrag"), "-v", dst.Name()).Output()
		if !bytes.Contains(out, []byte("shared")) {
			t.Errorf("%s build: %v\n%s", build, err, out)
		}
		// The next build must not see what this one writes into its output.
		if _, err := dst.WriteAt([]byte("edited"), 0); err != nil {
			t.Fatal(err)
		}
	}
}
