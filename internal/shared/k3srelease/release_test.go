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
)

const stable = "v1.36.4+k3s1"

var arches = []string{"amd64", "arm64", "arm"}

func setUp(t *testing.T) (*site.Site, *download.Client) {
	s := site.New(t)
	for _, arch := range arches {
		s.K3s(stable, site.K3sFiles{Arch: arch, Binary: []byte(stable + arch), Airgap: []byte("images " + arch)})
	}
	s.Channel("stable", stable)
	return s, &download.Client{Mirror: s.URL, RetryDelay: time.Millisecond}
}

func TestEveryFileOfARelease(t *testing.T) {
	_, client := setUp(t)
	v, err := Resolve(t.Context(), client, "")
	if err != nil || v.String() != stable {
		t.Fatalf("stable is %v, %v", v, err)
	}
	for _, arch := range arches {
		for kind, want := range map[Kind]string{Binary: stable + arch, Airgap: "images " + arch} {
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
	for content, want := range map[string]string{
		elf(2, 1, 62): "amd64", elf(2, 1, 183): "arm64", elf(1, 1, 40): "arm",
	} {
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

func FuzzParseVersion(f *testing.F) {
	f.Add("v1.37.0-rc2+k3s1")
	f.Add("1.36.4-k3s2")
	f.Fuzz(func(t *testing.T, text string) {
		if v, err := ParseVersion(text); err == nil {
			if again, err := ParseVersion(v.String()); err != nil || again != v {
				t.Errorf("%q is %v, which is %v: %v", text, v, again, err)
			}
		}
	})
}
