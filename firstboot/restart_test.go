//go:build linux

package firstboot

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	mathrand "math/rand/v2"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/prole-image/prole-image/internal/atomicfile"
	"github.com/prole-image/prole-image/internal/config"
	"github.com/prole-image/prole-image/internal/firstboot/systemd"
	"github.com/prole-image/prole-image/internal/paths"
	"github.com/prole-image/prole-image/internal/protocol"
	"github.com/prole-image/prole-image/internal/reason"
	"github.com/prole-image/prole-image/internal/trust"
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

func (*restartCounter) State(context.Context, string) (systemd.State, error) {
	return systemd.Active, nil
}

// serveEtcd answers every call, on a loopback address of its own that becomes the node's.
func serveEtcd(t *testing.T, n *node) *grpc.Server {
	n.member.Address = netip.AddrFrom4([4]byte{127, 77, mathrand.N[byte](255), 1})
	listener := sure(net.Listen("tcp", netip.AddrPortFrom(n.member.Address, 2379).String()))
	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{n.member.Address.AsSlice()}}
	der := sure(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	both := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: sure(x509.MarshalPKCS8PrivateKey(key))})...)
	for _, name := range []string{"server-ca.crt", "client.crt", "client.key"} {
		sure(atomicfile.Write(n.k3s.Authority("etcd/"+name), both, 0o600))
	}
	etcd := grpc.NewServer(grpc.Creds(credentials.NewServerTLSFromCert(new(sure(tls.X509KeyPair(both, both))))),
		grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error { return nil }))
	go func() { _ = etcd.Serve(listener) }()
	t.Cleanup(etcd.Stop)
	return etcd
}

func TestAHungServerWhoseEtcdVotesIsRestartedOnlyUnderTheLock(t *testing.T) {
	now := time.Now()
	n, services := servingNode(t, &now)
	n.health.disconnect()
	n.health.wasWell, n.health.unwellSince = true, now.Add(-hungAfter)
	sure(atomicfile.Write(n.path(paths.K3sBinary), []byte("k3s version v1.36.4+k3s1"), 0o755))
	etcd := serveEtcd(t, n)

	identity, key := sure(n.image.Found()), sure(trust.NewKey())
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
	if err := n.mend(t.Context(), hung); services.count > 0 || !strings.Contains(err.Error(), "c is down") {
		t.Errorf("while its etcd votes: %v, and %d restarts", err, services.count)
	}
	etcd.Stop()
	if err := n.mend(t.Context(), hung); services.count != 1 {
		t.Errorf("once its etcd is dead: %v, and %d restarts", err, services.count)
	}
}
