package protocol

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// serve answers on loopback with cred, and says that it is a server whatever it is.
func serve(t *testing.T, cred *trust.Credential) netip.AddrPort {
	s := &Server{
		Credential: func() *trust.Credential { return cred },
		Revoked:    func(name string) bool { return name == "former" },
	}
	SayHello.Handle(s, func(context.Context, trust.Holder, None) (hello Hello, _ error) {
		hello.Name, hello.Role, hello.Serving = "claimed", config.RoleServer, true
		return hello, nil
	})
	ClaimDisk.Handle(s, func(context.Context, trust.Holder, Claim) (None, error) { return None{}, nil })
	Enrol.Handle(s, func(context.Context, trust.Holder, Enrolment) (Grant, error) {
		return Grant{}, reason.NoSlot.Errorf("All three.")
	})
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = s.Serve(t.Context(), listener) }()
	return listener.Addr().(*net.TCPAddr).AddrPort()
}

func TestCertificatesDecide(t *testing.T) {
	key := must(trust.NewClusterKey())
	image, operator := must(key.ImageCredential(config.RoleInit, 1)), must(key.OperatorCredential())
	identity := must(image.NewIdentity())
	member := func(role config.Role) *trust.Credential {
		own := must(trust.NewKey())
		return must(image.Adopt(own, must(identity.SignNode(own.Public(), "proven", role))))
	}
	server, agent := member(config.RoleServer), member(config.RoleAgent)

	for name, cred := range map[string]*trust.Credential{"an agent": agent, "an image": image} {
		if must(Greet(t.Context(), Sockets{}, image, serve(t, cred))).Serves("") {
			t.Errorf("%s passes for a server", name)
		}
	}
	p := must(Greet(t.Context(), Sockets{}, image, serve(t, server)))
	if !p.Serves(identity.ID()) || p.Serves("another") || p.Hello.Name != "proven" {
		t.Errorf("the server is taken for %+v", p)
	}
	for _, cred := range []*trust.Credential{image, agent, server, operator, must(key.AddOperator("former"))} {
		if _, err := ClaimDisk.Call(t.Context(), cred, p, Claim{}); (err == nil) != (cred == operator) {
			t.Errorf("a claim by %s: %v", cred.Kind, err)
		}
	}

	_, err := Enrol.Call(t.Context(), image, p, Enrolment{})
	blocked, ok := errors.AsType[*reason.Blocked](err)
	if !ok || *blocked != (reason.Blocked{Code: reason.NoSlot, Detail: "All three."}) {
		t.Errorf("a refusal arrives as %v", err)
	}
	_, err = Enrol.Call(t.Context(), image, p, Enrolment{CSR: make([]byte, maxRequest)})
	if err == nil || reason.Is(err, reason.NoSlot) {
		t.Errorf("an oversized request: %v", err)
	}
	p.Addr = serve(t, agent)
	_, err = Enrol.Call(t.Context(), image, p, Enrolment{})
	if err == nil || !strings.Contains(err.Error(), "changed its certificate") {
		t.Errorf("a call to a machine that has been swapped: %v", err)
	}
}

func TestAnOperatorIsNotTurnedAway(t *testing.T) {
	key := must(trust.NewClusterKey())
	image, operator := must(key.ImageCredential(config.RoleAgent, 1)), must(key.OperatorCredential())
	addr := serve(t, image)
	greets := func(cred *trust.Credential, times int) (err error) {
		for i := 0; i < times && err == nil; i++ {
			_, err = Greet(t.Context(), Sockets{}, cred, addr)
		}
		return err
	}
	if err := errors.Join(greets(operator, 3*connBurst), greets(image, connBurst/2)); err != nil {
		t.Errorf("an operator's calls count against the limit: %v", err)
	}
	// Bare connections from the same address use the limit up.
	for range 2 * connBurst {
		_ = must(net.Dial("tcp", addr.String())).Close()
	}
	if err := greets(operator, 1); err != nil {
		t.Errorf("an operator takes a busy machine for one that is off: %v", err)
	}
}
