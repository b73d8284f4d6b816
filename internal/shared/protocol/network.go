package protocol

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/netip"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

type Network interface {
	// Ask is discovery.Query.Ask.
	Ask(ctx context.Context, q discovery.Query, on []net.Interface, found func(discovery.Lead)) error
	// Send makes one request to the machine at addr, once that has proved a holder which accept takes.
	Send(r *http.Request, addr netip.AddrPort, cred *trust.Credential,
		accept func(trust.Holder) error) (*http.Response, error)
	// Serve answers on Port until ctx ends.
	Serve(ctx context.Context, s *Server) error
}

// Sockets is the Network of mDNS and mutual TLS.
type Sockets struct{}

func (Sockets) Ask(ctx context.Context, q discovery.Query, on []net.Interface, found func(discovery.Lead)) error {
	return q.Ask(ctx, on, found)
}

func (Sockets) Send(r *http.Request, addr netip.AddrPort, cred *trust.Credential,
	accept func(trust.Holder) error) (*http.Response, error) {
	conn, err := (&tls.Dialer{Config: cred.TLSConfig(accept)}).DialContext(r.Context(), "tcp", addr.String())
	if err != nil {
		return nil, err
	}
	// One connection for one call: no proxy, no redirect, and nothing kept.
	transport := &http.Transport{
		DialTLSContext:         func(context.Context, string, string) (net.Conn, error) { return conn, nil },
		DisableKeepAlives:      true,
		DisableCompression:     true,
		MaxResponseHeaderBytes: maxHeader,
	}
	answer, err := transport.RoundTrip(r)
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("call %s: %w", addr, err)
	}
	return answer, nil
}

func (Sockets) Serve(ctx context.Context, s *Server) error {
	listener, err := net.Listen("tcp", fmt.Sprint(":", Port))
	if err != nil {
		return fmt.Errorf("listen for other machines: %w", err)
	}
	return s.Serve(ctx, listener)
}
