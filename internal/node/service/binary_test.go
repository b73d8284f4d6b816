//go:build linux

package service

import (
	"crypto/sha256"
	"errors"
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

func TestAnOlderK3sNeverStartsOnNewerData(t *testing.T) {
	const older, ran = "v1.35.2+k3s1", "v1.36.4+k3s1"
	web := site.New(t)
	for _, version := range []string{older, ran} {
		web.K3s(version, site.K3sFiles{Arch: "arm64", Binary: []byte("k3s version " + version)})
	}
	for name, tc := range map[string]struct {
		boot             string
		reflashed, spoil bool
		age              time.Duration
	}{
		"a boot disk from before the upgrade": {older, false, false, time.Hour},
		"an image of just now":                {older, true, false, 0},
		"a reflash and a damaged copy":        {older, true, true, time.Hour},
		"the same with --k3s at-boot":         {"", true, true, time.Hour},
	} {
		k := &testK3s{m: nodetest.New(t)}
		k.m.Enrol(config.RoleAgent, state.Member{K3sVersion: older, Registered: true})
		k.K3s = nodetest.Must(Load(k.m.Host))
		k.State.Manifest.K3s = manifest.K3s{AtBoot: tc.boot == "", Mirror: web.URL}
		put := func(version string, age time.Duration) {
			k.m.Put(paths.K3sBinary, "k3s version "+version)
			if err := os.Chtimes(k.m.Path(paths.K3sBinary), time.Time{}, time.Now().Add(-age)); err != nil {
				t.Fatal(err)
			}
		}
		put(ran, 2*time.Hour)
		err := provide(t, k.K3s)
		put(tc.boot, tc.age)
		k.Binary.version = ""
		if tc.reflashed {
			k.State.Manifest.K3s.SHA256 = fmt.Sprintf("%x", sha256.Sum256([]byte("k3s version "+tc.boot)))
			err = errors.Join(err, os.Remove(k.m.Path(paths.BootDiskDir+"/k3s-synced")))
		}
		if tc.spoil {
			k.m.Put(paths.NodeDir+"/k3s", "junk")
			web.Fail("k3s-arm64", site.Corrupt, site.Always)
			if provide(t, k.K3s) == nil {
				t.Errorf("after %s, with nothing to download, the node goes on with %s", name, k.Binary.Version())
			}
			web.ClearFaults()
			k.m.Time = k.m.Time.Add(downloadPause)
		}
		if err := errors.Join(err, provide(t, k.K3s)); err != nil || k.m.Read(paths.K3sBinary) != "k3s version "+ran {
			t.Errorf("after %s the node has %q (%v)", name, k.m.Read(paths.K3sBinary), err)
		}
	}
}
