package imagebuild

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/site"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
)

func k3sSite(t *testing.T) (*site.Site, *download.Client) {
	s := site.New(t)
	for _, version := range []string{oldK3s, newK3s} {
		for _, arch := range []string{"amd64", "arm64"} {
			s.K3s(version, site.K3sFiles{Arch: arch, Binary: []byte(version + arch)})
		}
	}
	s.Channel("stable", oldK3s)
	return s, &download.Client{Mirror: s.URL, RetryDelay: time.Millisecond}
}

func pinning(client *download.Client, lk *lock.Lock, arch string) *build {
	return &build{Options: Options{Client: client, Project: &project.Project{Lock: lk}}, arch: arch}
}

func TestPinHoldsOneVersionForAllArchitectures(t *testing.T) {
	s, client := k3sSite(t)
	dir := t.TempDir()
	build := func(asked, arch, want string) *lock.Lock {
		t.Helper()
		lk, errLock := lock.Load(filepath.Join(dir, lock.FileName))
		cache, errCache := download.OpenCache(dir)
		if err := cmp.Or(errLock, errCache); err != nil {
			t.Fatal(err)
		}
		defer cache.Close()
		a, err := pinning(client, lk, arch).pinK3s(t.Context(), asked, k3srelease.Binary)
		if err != nil {
			t.Fatal(err)
		}
		path, err := a.Cached(t.Context(), client, cache)
		if got, _ := os.ReadFile(path); cmp.Or(err, lk.Save()) != nil || string(got) != want+arch {
			t.Fatalf("%s for %s gave %q, %v", asked, arch, got, err)
		}
		return lk
	}
	build("stable", "arm64", oldK3s)
	s.Channel("stable", newK3s)
	build("stable", "amd64", oldK3s)
	before := len(s.Requests())
	build("", "arm64", oldK3s)
	build(oldK3s, "amd64", oldK3s)
	if extra := s.Requests()[before:]; len(extra) > 0 {
		t.Errorf("pinned builds asked for %v", extra)
	}
	if lk := build(newK3s, "arm64", newK3s); len(lk.K3s.Assets) != 1 {
		t.Errorf("checksums of the old version are left: %v", lk.K3s.Assets)
	}
}

func TestPinFollowsAnUpgrade(t *testing.T) {
	s, client := k3sSite(t)
	s.Channel("latest", newK3s)
	for _, tc := range []struct {
		config, flag, pinned string
		update               bool
		want                 string
	}{
		{"stable", "", newK3s, false, newK3s},
		{"stable", "", newK3s, true, newK3s},
		{oldK3s, "", newK3s, false, newK3s},
		{oldK3s, "", newK3s, true, newK3s},
		{oldK3s, oldK3s, newK3s, false, oldK3s},
		{"latest", "", oldK3s, true, newK3s},
		{"latest", "", "damaged", true, newK3s},
	} {
		b := pinning(client, &lock.Lock{K3s: lock.Release{Asked: tc.config, Version: tc.pinned}}, "amd64")
		b.K3s, b.Update, b.Project.Lock.K3s.Assets = tc.flag, tc.update, map[string]string{}
		if a, err := b.pinK3s(t.Context(), tc.config, k3srelease.Binary); err != nil || a.Version.String() != tc.want {
			t.Errorf("%+v gives %s, %v", tc, a.Version, err)
		}
	}
}

func TestPinOfWhatCannotBeFound(t *testing.T) {
	s, client := k3sSite(t)
	s.Redirect("https://update.k3s.io/v1-release/channels/latest", "https://portal.example/login")
	s.Fail("testing", site.HTML, site.Always)
	s.K3s("v1.30.0+k3s1", site.K3sFiles{Arch: "amd64", Binary: []byte("x")})
	for asked, want := range map[string]string{
		"v1.99": "use stable", "v1.99.0+k3s1": "choose a version", "1.36.4": "did you mean v1.36.4+k3s1?",
		"../x": "looks like", "latest": "not a release", "testing": "not a redirect",
		"v1.30.0+k3s1": "no checksum for k3s-airgap",
	} {
		lk, _ := lock.Load(filepath.Join(t.TempDir(), lock.FileName))
		_, err := pinning(client, lk, "amd64").pinK3s(t.Context(), asked, k3srelease.Airgap)
		if err == nil || !strings.Contains(err.Error()+hint.Next(err), want) || lk.K3s.Version != "" {
			t.Errorf("%s: got %v; hint %q; want %q", asked, err, hint.Next(err), want)
		}
	}
}
