//go:build linux

package firstboot

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/site"
	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// testNode has a directory for its root, a clock that the test sets, and a k3s that prints its own file.
func testNode(t *testing.T, now *time.Time) *node {
	h := host.Host{
		Root: t.TempDir(), Log: slog.New(slog.DiscardHandler),
		Network: &host.Netlink{}, Peers: protocol.Sockets{},
		StopPods: func(context.Context, string, time.Duration) error { return nil },
		Now:      func() time.Time { return *now },
		SetClock: func(to time.Time) error { *now = to; return nil },
		Run:      func(_ context.Context, name string, _ ...string) ([]byte, error) { return os.ReadFile(name) },
	}
	return &node{
		Host: h, store: state.At(h.Root), k3s: k3s.Install{Root: h.Root, Run: h.Run},
		manifest: &manifest.Manifest{Arch: "arm64"}, member: &state.Member{},
		cred: &trust.Credential{Holder: trust.Holder{Kind: trust.KindNode, Role: config.RoleAgent}},
	}
}

func TestK3sAtBoot(t *testing.T) {
	const clusters, newest = "v1.35.2+k3s1", "v1.36.4+k3s1"
	web := site.New(t)
	for _, version := range []string{clusters, newest} {
		web.K3s(version, site.K3sFiles{Arch: "arm64", Binary: []byte("k3s version " + version)})
	}
	web.Channel("stable", newest)

	for server, want := range map[string]string{"": newest, clusters: clusters} {
		now := time.Now()
		n := testNode(t, &now)
		n.manifest.K3s = manifest.K3s{AtBoot: true, Mirror: web.URL}
		n.member.K3sVersion = server

		web.Fail("k3s-arm64", site.Corrupt, site.Always)
		if err := n.provideBinary(t.Context(), false); !reason.Is(err, reason.K3sMissing) || n.read(paths.K3sBinary) != "" {
			t.Fatalf("a damaged download gave %v, and left %q", err, n.read(paths.K3sBinary))
		}
		web.Mend()
		now = now.Add(downloadPause)
		if err := n.provideBinary(t.Context(), false); err != nil || n.k3sVersion != want {
			t.Errorf("with a server at %q the node has %q (%v), want %s", server, n.k3sVersion, err, want)
		}
	}
}

func TestAServerNeverStartsAnEmptyCluster(t *testing.T) {
	const token, datastore = "/etc/rancher/k3s/prole-token", "/var/lib/rancher/k3s/server/db/state.db"
	const wal, tombstone = "/var/lib/rancher/k3s/server/db/etcd/member/wal", "/var/lib/rancher/k3s/server/db/etcd/tombstone"
	for name, tc := range map[string]struct {
		member state.Member
		files  []string
		want   reason.Code
	}{
		"an unspent decision":    {state.Member{Founding: true}, []string{token}, ""},
		"a live datastore":       {state.Member{}, []string{token, datastore}, ""},
		"a server to join":       {state.Member{URL: "https://192.0.2.1:6443"}, []string{token}, ""},
		"a removed founder":      {state.Member{}, []string{token, wal, tombstone}, reason.DatastoreLost},
		"a lost datastore":       {state.Member{}, []string{token}, reason.DatastoreLost},
		"a server, but no token": {state.Member{URL: "https://192.0.2.1:6443"}, nil, reason.TokenDrift},
	} {
		n := testNode(t, new(time.Now()))
		n.member, n.cred.Role = &tc.member, config.RoleServer
		for _, file := range tc.files {
			if _, err := atomicfile.Write(n.path(file), []byte("x"), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		if err := n.mayStart(config.RoleServer); (err != nil || tc.want != "") && !reason.Is(err, tc.want) {
			t.Errorf("%s: %v, want %q", name, err, tc.want)
		}
		if n.mayStart(config.RoleAgent) == nil {
			t.Errorf("%s: a server may start as an agent", name)
		}
	}
}

func TestVersionFollowsTheBinary(t *testing.T) {
	n := testNode(t, new(time.Now()))
	built := time.Now().Add(-time.Hour)
	put := func(version string, at time.Time) (sum string) {
		text := []byte("k3s version " + version)
		_, err := atomicfile.Write(n.path(paths.K3sBinary), text, 0o755)
		if err := errors.Join(err, os.Chtimes(n.path(paths.K3sBinary), at, at)); err != nil {
			t.Fatal(err)
		}
		return fmt.Sprintf("%x", sha256.Sum256(text))
	}
	want := func(what, version string) {
		if err := n.provideBinary(t.Context(), false); err != nil || n.k3sVersion != version || n.read(paths.K3sBinary) != "k3s version "+version {
			t.Errorf("after %s the version is %s (%v), want %s", what, n.k3sVersion, err, version)
		}
	}
	n.manifest.K3s.SHA256 = put("2", built)
	want("the first boot", "2")
	n.manifest.K3s.SHA256, n.k3sVersion = put("1", built), ""
	want("a reflash with a k3s of the same size and time", "2")
	put("3", built.Add(time.Minute))
	want("an upgrade in place", "3")
}

func TestAddressesThatK3sCannotUse(t *testing.T) {
	for _, tc := range []struct {
		addr, pods  string
		static, fit bool
	}{
		{"192.0.2.7/24", "", false, true},
		{"169.254.1.1/16", "", false, false},
		{"2001:db8::7/64", "", false, false},
		{"2001:db8::7/64", "10.42.0.0/16,fd00::/56", false, false},
		{"2001:db8::7/64", "fd00::/56", false, true},
		{"2001:db8::7/64", "", true, true},
	} {
		n := testNode(t, new(time.Now()))
		n.link.Addr, n.link.Static = netip.MustParsePrefix(tc.addr), tc.static
		n.manifest.K3s.Server = config.K3sKeys{"cluster-cidr": config.Scalar(tc.pods)}
		if err := n.checkAddress(); (err == nil) != tc.fit {
			t.Errorf("%+v: %v", tc, err)
		}
	}
}
