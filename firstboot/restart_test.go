//go:build linux

package firstboot

import (
	"context"
	"errors"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func TestANewAddressRestartsAServerOnlyUnderTheLock(t *testing.T) {
	now := time.Now()
	n, services := servingNode(t, &now)
	sure(atomicfile.Write(n.path(launchedWith), []byte("old"), 0o600))
	n.digest = "new"
	sure(atomicfile.Write(n.path("/var/lib/rancher/k3s/server/db/etcd/member/wal/0.wal"), nil, 0o600))
	if err := n.start(t.Context()); err != nil || services.count > 0 || !n.warnsOf(reason.RestartWaiting) {
		t.Errorf("with no answer: %v, %d restarts, and the warnings %v", err, services.count, n.warnings())
	}
	if err := os.RemoveAll(n.path("/var/lib/rancher/k3s/server/db/etcd")); err != nil {
		t.Fatal(err)
	}
	err := errors.Join(n.start(t.Context()), n.start(t.Context()))
	if err != nil || services.count != 1 || n.warnsOf(reason.RestartWaiting) {
		t.Errorf("before its move into etcd: %v, %d restarts, and the warnings %v", err, services.count, n.warnings())
	}
}

func (*restartCounter) State(context.Context, string) (host.UnitState, error) {
	return host.Active, nil
}

func TestAHungServerWhoseEtcdVotesIsRestartedOnlyUnderTheLock(t *testing.T) {
	now := time.Now()
	n, services := servingNode(t, &now)
	n.health.disconnect()
	n.health.wasWell, n.health.unwellSince = true, now.Add(-hungAfter)
	sure(atomicfile.Write(n.path(paths.K3sBinary), []byte("k3s version v1.36.4+k3s1"), 0o755))

	identity, key := sure(n.image.NewIdentity()), sure(trust.NewKey())
	signed := func(key trust.Key, name string) *trust.Credential {
		return sure(n.image.Adopt(key, sure(identity.SignNode(key.Public(), name, config.RoleServer))))
	}
	other := signed(key, "b")
	n.cred = signed(sure(n.store.Key()), "a")
	s := &protocol.Server{Credential: func() *trust.Credential { return other }}
	protocol.SayHello.Handle(s, func(context.Context, caller, none) (protocol.Hello, error) {
		return protocol.Hello{Serving: true}, nil
	})
	protocol.LockStop.Handle(s, func(context.Context, caller, protocol.Stop) (protocol.StopAnswer, error) {
		return protocol.StopAnswer{Refusal: "c is down"}, nil
	})
	listener := sure(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = s.Serve(t.Context(), listener) }()
	n.manifest.Peers = []string{listener.Addr().String()}
	n.manifest.Network.Ignore = []string{""} // every interface, so that no mDNS leaves this machine

	hung := errors.New("the API does not answer")
	t.Run("while its etcd votes", func(t *testing.T) {
		runEtcd(t, n, "ABc")
		if err := n.mend(t.Context(), hung); services.count > 0 || !strings.Contains(err.Error(), "c is down") {
			t.Errorf("got %v, and %d restarts", err, services.count)
		}
	})
	if err := n.mend(t.Context(), hung); services.count != 1 {
		t.Errorf("once its etcd is dead: %v, and %d restarts", err, services.count)
	}
}
