package operator

import (
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

func TestWhatApplyDoesNotChangeIsNamed(t *testing.T) {
	const airgap = "k3s-airgap-images-arm64.tar.zst"
	type built = protocol.Built
	k3s := func(asked, pinned string) func(*wanted, *built) {
		return func(w *wanted, _ *built) {
			w.K3s.Version, w.lock.K3s = asked, lock.Release{Asked: asked, Version: pinned}
		}
	}
	for i, tc := range []struct {
		edit func(*wanted, *built)
		want string
	}{
		{func(*wanted, *built) {}, ""},
		{k3s("v1.34.2+k3s1", ""), ""},
		{k3s("v1.35.0+k3s1", ""), "k3s.version: the node runs v1.34.2+k3s1, and the config asks for v1.35.0+k3s1: " +
			"run `prole-image upgrade v1.35.0+k3s1`"},
		{k3s("v1.34.1+k3s1", ""), "set k3s.version to v1.34.2+k3s1"},
		{k3s("v1.34.1+k3s1", "v1.34.2+k3s1"), ""},
		{k3s("v1.33", "v1.34.2+k3s1"), ""},
		{k3s("stable", "v1.34.3+k3s1"), "upgrade v1.34.3+k3s1"},
		{k3s("stable", "v1.33.0+k3s1"), ""},
		{k3s("v1.34", ""), ""},
		{k3s("v1.35", ""), "with a release of v1.35"},
		{k3s("v1.3", ""), "asks for v1.3:"},
		{func(w *wanted, _ *built) { w.K3s.Airgap = true }, "k3s.airgap: the config has"},
		{func(_ *wanted, b *built) { b.Images[airgap] = "x" }, "k3s.airgap: the node has"},
		{func(w *wanted, b *built) { w.images[airgap], b.Images[airgap] = "x", "x" }, ""},
		{
			func(w *wanted, b *built) { w.images["a.tar"], w.images["new.tar"], b.Images["old.tar"] = "2", "", "" },
			"k3s.images: the node has another a.tar, lacks new.tar, still has old.tar",
		},
		{func(w *wanted, _ *built) { w.Tailscale.Version = "1.92.0" }, "tailscale.version: the node has 1.90.0"},
		{func(w *wanted, _ *built) { w.lock.Tailscale = lock.Release{Asked: "stable", Version: "1.92.0"} }, "1.92.0"},
		{func(w *wanted, _ *built) { w.Tailscale.Archive, w.tailscaled["arm64"] = "/t.tgz", "x" }, "than t.tgz"},
		{func(w *wanted, _ *built) { w.CloudInit.Content = []byte("new") }, "has booted with other"},
		{func(w *wanted, _ *built) { w.CloudInit.Content = nil }, "cloud-init: the node has user-data"},
		{func(_ *wanted, b *built) { b.UserData = "" }, "cloud-init: the config has user-data"},
		{func(_ *wanted, b *built) { b.CloudInit, b.UserData = false, "" }, ""},
		{func(w *wanted, _ *built) { w.lock.Bases["os"] = lock.Base{Checksum: "sha256:2"} },
			"base: the node was built"},
		{func(w *wanted, b *built) { b.InPlace, w.K3s.Airgap = true, true }, "install a new bundle"},
	} {
		w := wanted{
			Config: &config.Config{
				K3s: config.K3s{Version: "stable"}, Tailscale: &config.Tailscale{Version: config.TailscaleStable},
				CloudInit: config.CloudInit{Content: []byte("data")},
			},
			lock:   &lock.Lock{Bases: map[string]lock.Base{"os": {Checksum: "sha256:1"}}},
			images: map[string]string{"a.tar": "1"}, tailscaled: map[string]string{},
		}
		b := built{
			Base: "sha256:1", Tailscale: "1.90.0", Images: map[string]string{"a.tar": "1"},
			CloudInit: true, UserData: revision.Sum([]byte("data")),
		}
		tc.edit(&w, &b)
		all, got := w.unapplied(protocol.Status{Arch: "arm64", K3sVersion: "v1.34.2+k3s1"}, &b), ""
		for _, u := range all {
			got += u.Setting + ": " + u.Message + ": " + u.Next
		}
		if len(all) != min(len(tc.want), 1) || !strings.Contains(got, tc.want) {
			t.Errorf("case %d: got %q, want %q", i, got, tc.want)
		}
	}
}

func TestAK3sThatIsNoReleaseIsComparedToo(t *testing.T) {
	w := wanted{lock: &lock.Lock{}, Config: &config.Config{K3s: config.K3s{Version: "v1.35.0+k3s1"}}}
	const want = "the node runs v1.34.2+k3s-0abc, and the config asks for v1.35.0+k3s1"
	if got := w.k3s("v1.34.2+k3s-0abc").Message; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
