//go:build linux && e2e

package e2e

import (
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/shared/config"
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
