//go:build linux

package service

import (
	"crypto/sha256"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/lab/site"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// provide runs the step until no download is under way.
func provide(t *testing.T, k *K3s) error {
	err := k.Binary.Provide(t.Context())
	for k.Binary.download != nil {
		k.Loop.Pause(t.Context(), time.Minute)
		err = k.Binary.Provide(t.Context())
	}
	return err
}

func TestK3sAtBoot(t *testing.T) {
	const clusters, newest = "v1.35.2+k3s1", "v1.36.4+k3s1"
	web := site.New(t)
	for _, version := range []string{clusters, newest} {
		web.K3s(version, site.K3sFiles{Arch: "arm64", Binary: []byte("k3s version " + version)})
	}
	web.Channel("stable", newest)

	for server, want := range map[string]string{"": newest, clusters: clusters} {
		m := nodetest.New(t)
		m.Enrol(config.RoleAgent, state.Member{K3sVersion: server})
		k := nodetest.Must(Load(m.Host))
		k.State.Manifest.K3s = manifest.K3s{AtBoot: true, Mirror: web.URL}

		web.Fail("k3s-arm64", site.Corrupt, site.Always)
		if err := provide(t, k); !reason.Is(err, reason.K3sMissing) || m.Read(paths.K3sBinary) != "" {
			t.Fatalf("a damaged download gave %v, and left %q", err, m.Read(paths.K3sBinary))
		}
		web.ClearFaults()
		m.Time = m.Time.Add(downloadPause)
		if err := provide(t, k); err != nil || k.Binary.Version() != want {
			t.Errorf("with a server at %q the node has %q (%v), want %s", server, k.Binary.Version(), err, want)
		}
	}
}

func TestVersionFollowsTheBinary(t *testing.T) {
	k, built := newK3s(t, config.RoleAgent, state.Member{}), time.Now().Add(-time.Hour)
	put := func(version string, at time.Time) (sum string) {
		k.m.Put(paths.K3sBinary, "k3s version "+version)
		if err := os.Chtimes(k.m.Path(paths.K3sBinary), at, at); err != nil {
			t.Fatal(err)
		}
		return fmt.Sprintf("%x", sha256.Sum256([]byte("k3s version "+version)))
	}
	want := func(what, version string) {
		err := provide(t, k.K3s)
		if err != nil || k.Binary.Version() != version || k.m.Read(paths.K3sBinary) != "k3s version "+version {
			t.Errorf("after %s the version is %s (%v), want %s", what, k.Binary.Version(), err, version)
		}
	}
	k.State.Manifest.K3s.SHA256 = put("2", built)
	want("the first boot", "2")
	k.State.Manifest.K3s.SHA256, k.Binary.version = put("1", built), ""
	want("a reflash with a k3s of the same size and time", "2")
	put("3", built.Add(time.Minute))
	want("an upgrade in place", "3")
}
