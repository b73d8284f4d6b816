package operator

import (
	"context"
	"net"
	"sync/atomic"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestStatusOfAMachineThatChangesAfterItsGreeting(t *testing.T) {
	key, own := must(trust.NewClusterKey()), must(trust.NewKey())
	image := must(key.ImageCredential(config.RoleInit, 1))
	op := Operator{Network: protocol.Sockets{}, Credential: must(key.OperatorCredential())}
	var shown atomic.Pointer[trust.Credential]
	shown.Store(image)
	server := &protocol.Server{Credential: shown.Load}
	protocol.SayHello.Handle(server, func(context.Context, trust.Holder, protocol.None) (protocol.Hello, error) {
		return protocol.Hello{Name: "pi"}, nil
	})
	protocol.GetStatus.Handle(server, func(context.Context, trust.Holder, protocol.None) (protocol.Status, error) {
		return protocol.Status{State: protocol.StateJoined}, nil
	})
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(t.Context(), listener) }()
	addr := listener.Addr().(*net.TCPAddr).AddrPort()
	greeted := must(protocol.Greet(t.Context(), protocol.Sockets{}, op.Credential, addr))

	signed := must(must(image.NewIdentity()).SignNode(own.Public(), "pi", config.RoleServer))
	shown.Store(must(image.Adopt(own, signed)))
	if s := op.statusOf(t.Context(), greeted); s.State != protocol.StateJoined || s.Name != "pi" {
		t.Errorf("after it has enrolled:\n%s", s)
	}
	_ = listener.Close()
	if s := op.statusOf(t.Context(), greeted); s.Reason == nil || s.Reason.Code != reason.NoAnswer || s.Name != "pi" {
		t.Errorf("after it has gone:\n%s", s)
	}
}
