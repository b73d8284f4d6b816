package imagebuild

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lab/site"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// afterK3s serves a base, but not before the site has been asked for the k3s of the board's usual architecture.
func (w *workspace) afterK3s(base string) (url string) {
	mux := http.NewServeMux()
	mux.HandleFunc("/base", func(to http.ResponseWriter, r *http.Request) {
		isK3s := func(r site.Request) bool { return strings.HasSuffix(r.Path, "/k3s-arm64") }
		for start := time.Now(); !slices.ContainsFunc(w.site.Requests(), isK3s); time.Sleep(5 * time.Millisecond) {
			if time.Since(start) > 30*time.Second {
				http.Error(to, "k3s waits for the base", http.StatusTeapot)
				return
			}
		}
		http.ServeFile(to, r, base)
	})
	server := httptest.NewServer(mux)
	w.t.Cleanup(server.Close)
	return server.URL + "/base"
}

func TestK3sIsFetchedBesideTheBase(t *testing.T) {
	t.Parallel()
	for arch, other := range map[string]string{"arm64": "k3s-armhf", "arm": "k3s-arm64"} {
		w := newWorkspace(t, plainConfig)
		w.site.K3s(oldK3s, site.K3sFiles{Arch: "arm64", Binary: program("arm64", "k3s")},
			site.K3sFiles{Arch: "arm", Binary: program("arm", "k3s")})
		w.site.Channel("stable", oldK3s)
		o := w.options("rpi4", "out.img")
		o.Base = w.afterK3s(fixture.Build(t, fixture.DebianPi,
			fixture.File("/usr/lib/systemd/systemd", string(fixture.ELF(arch)))))
		w.build(o)
		if contents(t, o.Output)[paths.K3sBinary] != string(program(arch, "k3s")) {
			t.Errorf("the image lacks the k3s for %s", arch)
		}
		if lock := string(read(t, w.path("prole.lock"))); strings.Contains(lock, other) {
			t.Errorf("a build for %s pinned\n%s", arch, lock)
		}
		asked := len(w.site.Requests())
		w.build(o)
		if more := w.site.Requests()[asked:]; len(more) > 0 {
			t.Errorf("the next build for %s asked for %v", arch, more)
		}
	}
}

func TestABadBaseDoesNotWaitForK3s(t *testing.T) {
	t.Parallel()
	w := newWorkspace(t, plainConfig)
	w.publishK3s(oldK3s)
	w.site.Fail("k3s-arm64", site.Stall, site.Always)
	o := w.options("rpi4", "")
	o.Output = olderOutput(t)
	o.Base = w.afterK3s(w.write("base", make([]byte, 1024))) + "#sha256=" + strings.Repeat("0", 64)
	if _, err := w.try(o); err == nil || !strings.Contains(err.Error(), "/base: the checksum does not match") {
		t.Errorf("got %v", err)
	}
	wantOnlyOlder(t, o.Output)
}
