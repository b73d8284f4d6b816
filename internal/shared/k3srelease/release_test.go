package k3srelease

import (
	"cmp"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/site"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project/lock"
)

const older, newer = "v1.36.4+k3s1", "v1.36.5+k3s1"

var arches = []string{"amd64", "arm64", "arm"}

func setUp(t *testing.T) (*site.Site, *download.Client) {
	s := site.New(t)
	for _, version := range []string{older, newer} {
		for _, arch := range arches {
			s.K3s(version, site.K3sFiles{Arch: arch, Binary: []byte(version + arch), Airgap: []byte("images " + arch)})
		}
	}
	s.Channel("stable", older)
	return s, &download.Client{Mirror: s.URL, RetryDelay: time.Millisecond}
}

func TestEveryFileOfARelease(t *testing.T) {
	_, client := setUp(t)
	v, err := Resolve(t.Context(), client, "")
	if err != nil || v.String() != older {
		t.Fatalf("stable is %v, %v", v, err)
	}
	for _, arch := range arches {
		for kind, want := range map[Kind]string{Binary: older + arch, Airgap: "images " + arch} {
			dest := filepath.Join(t.TempDir(), "bin", "file")
			a, err := Lookup(t.Context(), client, v, arch, kind)
			if err == nil {
				err = a.Save(t.Context(), client, dest)
			}
			if got, _ := os.ReadFile(dest); err != nil || string(got) != want {
				t.Fatalf("%s: got %q, %v", a.URL, got, err)
			}
			if info, _ := os.Stat(dest); runtime.GOOS != "windows" && (info.Mode()&0o100 != 0) != (kind == Binary) {
				t.Errorf("%s has mode %v", a.Name, info.Mode())
			}
		}
	}
}

func TestPinHoldsOneVersionForAllArchitectures(t *testing.T) {
	s, client := setUp(t)
	dir := t.TempDir()
	build := func(asked, arch, want string) *lock.Lock {
		t.Helper()
		lk, errLock := lock.Load(filepath.Join(dir, lock.FileName))
		cache, errCache := download.OpenCache(dir)
		if err := cmp.Or(errLock, errCache); err != nil {
			t.Fatal(err)
		}
		defer cache.Close()
		a, err := Pinned(t.Context(), client, lk, asked, arch, Binary)
		if err != nil {
			t.Fatal(err)
		}
		path, err := a.Cached(t.Context(), client, cache)
		if got, _ := os.ReadFile(path); cmp.Or(err, lk.Save()) != nil || string(got) != want+arch {
			t.Fatalf("%s for %s gave %q, %v", asked, arch, got, err)
		}
		return lk
	}
	build("stable", "arm64", older)
	s.Channel("stable", newer)
	build("stable", "amd64", older)
	before := len(s.Requests())
	build("", "arm64", older)
	build(older, "amd64", older)
	if extra := s.Requests()[before:]; len(extra) > 0 {
		t.Errorf("pinned builds asked for %v", extra)
	}
	if lk := build(newer, "arm64", newer); len(lk.K3s.Assets) != 1 {
		t.Errorf("checksums of the old version are left: %v", lk.K3s.Assets)
	}
}

func TestWhatCannotBeFound(t *testing.T) {
	s, client := setUp(t)
	s.Redirect(channelsURL+"latest", "https://portal.example/login")
	s.Fail("testing", site.HTML, site.Always)
	s.K3s("v1.30.0+k3s1", site.K3sFiles{Arch: "amd64", Binary: []byte("x")})
	for asked, want := range map[string]string{
		"v1.99": "use stable", "v1.99.0+k3s1": "choose a version", "1.36.4": "did you mean v1.36.4+k3s1?",
		"../x": "looks like", "latest": "not a release", "testing": "not a redirect", "v1.30.0+k3s1": "no checksum for k3s-airgap",
	} {
		lk, _ := lock.Load(filepath.Join(t.TempDir(), lock.FileName))
		_, err := Pinned(t.Context(), client, lk, asked, "amd64", Airgap)
		if err == nil || !strings.Contains(err.Error()+hint.Next(err), want) || lk.K3s.Version != "" {
			t.Errorf("%s: got %v; hint %q; want %q", asked, err, hint.Next(err), want)
		}
	}
}

func TestVersionOrder(t *testing.T) {
	rising := []string{"v1.9.11+k3s1", "v1.36.4-rc1+k3s1", "v1.36.4-rc10+k3s1", "v1.36.4+k3s1", "v1.36.4-rc1+k3s2",
		"v1.36.4+k3s2", "v1.36.10+k3s1", "v2.0.0+k3s1"}
	for i, a := range rising {
		v, err := ParseVersion(a)
		if err != nil || v.String() != a {
			t.Fatalf("%s reads as %v, %v", a, v, err)
		}
		for j, b := range rising {
			if w, _ := ParseVersion(b); v.Compare(w) != cmp.Compare(i, j) {
				t.Errorf("%s against %s is %d", a, b, v.Compare(w))
			}
		}
	}
}

func TestArch(t *testing.T) {
	elf := func(class, order, machine byte) string {
		head := append([]byte("\x7fELF"), make([]byte, 60)...)
		head[4], head[5], head[18] = class, order, machine
		return string(head)
	}
	for content, want := range map[string]string{elf(2, 1, 62): "amd64", elf(2, 1, 183): "arm64", elf(1, 1, 40): "arm"} {
		if got, err := Arch(strings.NewReader(content)); got != want {
			t.Errorf("got %q, %v; want %s", got, err, want)
		}
	}
	for content, want := range map[string]string{
		elf(2, 1, 243): "RISC-V", elf(1, 1, 62): "class 1", elf(2, 2, 0): "big-endian",
		"": "empty", "#!/bin/sh\n": "script", "<!DOCTYPE html>": "web page", "\x7fELF": "not a Linux executable",
	} {
		if got, err := Arch(strings.NewReader(content)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %q, %v; want %s", got, err, want)
		}
	}
}
