//go:build linux && e2e

package e2e

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

func TestClusterIsInitialisedDespiteAPowerCut(t *testing.T) {
	s := newScene(t, leanServers)
	a := s.Native("a", config.RoleInit)
	a.Start(fast...)
	install := k3s.Install{Root: a.Path("/")}
	for deadline := time.Now().Add(s.Timeout); !install.Etcd().Exists() && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	a.PowerCut()
	if !install.Etcd().Unfinished() {
		t.Fatal("the power was not cut between etcd's start and the storing of the secrets")
	}
	a.Start(fast...)
	s.AwaitJoined(a.Addr)
	s.UseNative(a)
	s.MustKubectl("create", "configmap", "kept")

	s.Say("a finished etcd is never initialised again")
	a.PowerCut()
	a.Start(fast...)
	s.AwaitKubectl("the ConfigMap is there", "configmap/kept", "get", "configmap/kept", "-o", "name")
}

func TestDay2RotationSurvivesAPowerCut(t *testing.T) {
	const (
		configured = "/etc/rancher/k3s/prole-token"
		inData     = "/var/lib/rancher/k3s/server/token"
		rotation   = configured + ".rotation"
	)
	s := newScene(t, "k3s: {server: {disable-scheduler: true}}")
	server := s.Native("server", config.RoleInit)
	server.Start(fast...)
	s.AwaitJoined(server.Addr)
	token := func(file string) string { return k3s.Password(strings.TrimSpace(readFile(t, server.Path(file)))) }
	// cut leaves the files as k3s has them until it answers, whether or not it has sealed the datastore.
	cut := func(old, next, want, count string) {
		t.Helper()
		server.PowerCut()
		server.Put(rotation, next+" "+old)
		server.Put(configured, old)
		server.Put(inData, next)
		server.Start("-speed", "15")
		s.AwaitJoined(server.Addr)
		if _, err := os.Stat(server.Path(rotation)); err == nil || token(configured) != want || token(inData) != want {
			t.Fatalf("the rotation is still open (%v), or has ended with the wrong token", err)
		}
		_, got, _ := strings.Cut(readFile(t, server.Path(paths.NodeDir+"/member.json")), `"rotations": `)
		if got[:min(1, len(got))] != count {
			t.Errorf("it counts %.1q rotations, want %q", got, count)
		}
	}
	first := token(configured)
	s.Say("the cut comes before the datastore is sealed")
	cut(first, "never-used", first, "")

	s.Say("and after it")
	mustCLI(s, "token", "rotate", "--yes")
	second := token(configured)
	cut(first, second, second, "2")
}
