package imagebuild

import (
	"bytes"
	"compress/gzip"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lab/site"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

const oldK3s, newK3s = "v1.36.4+k3s1", "v1.36.5+k3s1"

// publish makes a base and a k3s release the newest on the site. Both are marked with the version.
func (w *workspace) publish(version string) {
	var packed bytes.Buffer
	z, _ := gzip.NewWriterLevel(&packed, gzip.BestSpeed)
	_, err := z.Write(read(w.t, fixture.Build(w.t, fixture.RaspiOSTrixie, fixture.File("/etc/release", version))))
	must(w.t, err)
	must(w.t, z.Close())
	w.site.Base("raspios-trixie", "rpi4", packed.Bytes())
	w.publishK3s(version)
}

func (w *workspace) publishK3s(version string) {
	w.site.K3s(version,
		site.K3sFiles{Arch: "arm64", Binary: program("arm64", version), Airgap: []byte("images of " + version)})
	w.site.Channel("stable", version)
}

// deadAddress is a loopback URL at which nothing listens.
func deadAddress() string {
	server := httptest.NewServer(nil)
	server.Close()
	return server.URL
}

func TestDownloadsArePinnedAndCached(t *testing.T) {
	t.Parallel()
	w := newWorkspace(t, plainConfig+"k3s: {airgap: true}\n")
	o := w.options("rpi4", "out.img")
	wantRelease := func(version string) {
		t.Helper()
		files := contents(t, o.Output)
		for _, path := range []string{
			"/etc/release", paths.K3sBinary, paths.Manifest, paths.StagedImages + "/k3s-airgap-images-arm64.tar.zst",
		} {
			if !strings.Contains(files[path], version) {
				t.Errorf("%s is not of %s", path, version)
			}
		}
		if !bytes.Contains(read(t, w.path("prole.lock")), []byte(version)) {
			t.Errorf("the lock does not pin %s", version)
		}
	}
	w.publish(oldK3s)
	w.build(o)
	wantRelease(oldK3s)
	first := digest(t, o.Output)

	w.publish(newK3s)
	asked := len(w.site.Requests())
	w.build(o)
	if more := w.site.Requests()[asked:]; len(more) > 0 {
		t.Errorf("a pinned build with a warm cache asked for %v", more)
	}
	w.cache = t.TempDir()
	w.build(o)
	if digest(t, o.Output) != first {
		t.Error("a pinned build with an empty cache gives other bytes")
	}

	o.Update = true
	w.build(o)
	wantRelease(newK3s)
}

func TestLockedClusterIDAndGenerationReachTheImage(t *testing.T) {
	t.Parallel()
	const layout = fixture.DebianPi
	w := newWorkspace(t, plainConfig)
	w.write("prole.lock", []byte("version: 1\ncluster-id: c0ffee\ngeneration: 3\n"))
	o := w.local(layout, fixture.Build(t, layout), "out.img")
	o.Role = config.RoleInit
	if warnings := strings.Join(w.build(o).Warnings, "\n"); !strings.Contains(warnings, "never starts") {
		t.Errorf("the warnings are %q", warnings)
	}
	report, err := Inspect(t.Context(), o.Output, nil)
	must(t, err)
	if report.Node.ClusterID != "c0ffee" || report.Node.Generation != 3 {
		t.Errorf("the image is %+v", report.Node)
	}
}

func TestUnreachableHostNamesTheWayRound(t *testing.T) {
	t.Parallel()
	w, base := newWorkspace(t, plainConfig), fixture.Build(t, fixture.DebianPi)
	o := w.options("rpi4", "out.img")
	o.Client.Mirror = deadAddress()
	for _, tc := range []struct{ base, want, unwanted string }{
		{"", "--base debian", "--k3s at-boot"},
		{base, "--k3s at-boot", "--base debian"},
	} {
		o.Base = tc.base
		_, err := w.try(o)
		if next := hint.Next(err); !strings.Contains(next, tc.want) || strings.Contains(next, tc.unwanted) ||
			!strings.Contains(err.Error(), strings.TrimPrefix(o.Client.Mirror, "http://")) {
			t.Errorf("got %v, with the hint %q", err, next)
		}
	}
	if entries, _ := os.ReadDir(w.dir); len(entries) != 1 {
		t.Errorf("the failures left %v", entries)
	}
}

func TestK3sAtBoot(t *testing.T) {
	t.Parallel()
	w := newWorkspace(t, plainConfig)
	o := w.options("rpi4", "out.img")
	o.Base, o.K3s = fixture.Build(t, fixture.DebianPi), K3sAtBoot
	built := func(mirror string) manifest.K3s {
		t.Helper()
		o.Client.Mirror = mirror
		w.build(o)
		files := contents(t, o.Output)
		m, err := manifest.Parse([]byte(files[paths.Manifest]))
		must(t, err)
		if _, has := files[paths.K3sBinary]; has || !m.K3s.AtBoot || m.K3s.Mirror != mirror {
			t.Errorf("binary in the image: %t; manifest %+v", has, m.K3s)
		}
		return m.K3s
	}
	if k3s := built(deadAddress()); k3s.Version != "stable" || k3s.SHA256 != "" {
		t.Errorf("with no network: %+v", k3s)
	}
	w.publishK3s(oldK3s)
	if k3s := built(w.site.URL); k3s.Version != oldK3s || len(k3s.SHA256) != 64 {
		t.Errorf("with the network: %+v", k3s)
	}
}
