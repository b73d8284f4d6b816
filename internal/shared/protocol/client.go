package protocol

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"time"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Peer is a machine that has proved that it stems from the cluster key.
type Peer struct {
	Addr netip.AddrPort
	// Holder comes from its certificate. Hello is only what it says.
	Holder trust.Holder
	Hello  Hello
	// via is the network on which it was greeted.
	via Network
}

// Serves reports whether p is a proven server that can enrol now. If clusterID is not
// empty it must be of that cluster, or of one that the operator has started in its place.
func (p Peer) Serves(clusterID string) bool {
	h := p.Holder
	return h.IsServer() && p.Hello.Serving && (clusterID == "" || h.ClusterID == clusterID || h.Succeeds(clusterID))
}

const (
	helloTimeout = 8 * time.Second
	// callTimeout bounds a call whose context has no deadline of its own.
	callTimeout = 45 * time.Second
	maxBody     = 256 << 10
)

// Greet asks the machine at addr who it is.
func Greet(ctx context.Context, via Network, cred *trust.Credential, addr netip.AddrPort) (Peer, error) {
	ctx, cancel := context.WithTimeout(ctx, helloTimeout)
	defer cancel()
	p := Peer{Addr: addr, via: via}
	var err error
	p.Hello, err = exchange[Hello](ctx, cred, p, SayHello.path, None{}, nil, func(h trust.Holder) error {
		if h.Kind != trust.KindImage && h.Kind != trust.KindNode {
			return fmt.Errorf("%s is no machine", addr)
		}
		p.Holder = h
		return nil
	})
	if p.Holder.Kind == trust.KindNode {
		// Where the certificate speaks, what the peer says does not count.
		p.Hello.Name, p.Hello.Role, p.Hello.ClusterID = p.Holder.Name, p.Holder.Role, p.Holder.ClusterID
	}
	return p, err
}

// GreetSelf is Greet for the node's program on this machine.
func GreetSelf(ctx context.Context, via Network, cred *trust.Credential) (Peer, error) {
	return Greet(ctx, via, cred, netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), Port))
}

// Call makes the call to p. It sends nothing unless p still shows the key that it was greeted with.
func (e Endpoint[Req, Resp]) Call(ctx context.Context, cred *trust.Credential, p Peer, req Req) (Resp, error) {
	if _, ok := ctx.Deadline(); !ok {
		return e.CallWithin(ctx, callTimeout, cred, p, req)
	}
	return exchange[Resp](ctx, cred, p, e.path, req, nil, p.unchanged)
}

// CallWithin is Call with a timeout of its own.
func (e Endpoint[Req, Resp]) CallWithin(ctx context.Context, timeout time.Duration, cred *trust.Credential, p Peer,
	req Req) (Resp, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return e.Call(ctx, cred, p, req)
}

func (p Peer) unchanged(h trust.Holder) error {
	if h != p.Holder {
		return fmt.Errorf("the machine at %s has changed its certificate", p.Addr.Addr())
	}
	return nil
}

// exchange is post for an answer in JSON. An operator's is scrubbed, since any of it may reach a terminal.
func exchange[Resp, Req any](ctx context.Context, cred *trust.Credential, p Peer, path string,
	req Req, more io.Reader, accept func(trust.Holder) error) (resp Resp, err error) {
	answer, err := post(ctx, cred, p, path, req, more, accept)
	if err != nil {
		return resp, err
	}
	defer answer.Body.Close()
	if err := json.NewDecoder(io.LimitReader(answer.Body, maxBody)).Decode(&resp); err != nil {
		return resp, fmt.Errorf("read the answer of %s: %w", p.Addr, err)
	}
	if cred.Kind == trust.KindOperator {
		Scrub(&resp)
	}
	return resp, nil
}

// post sends req, and then more if there is any. A refusal is an error. Closing the answer's body hangs up.
func post[Req any](ctx context.Context, cred *trust.Credential, p Peer, path string,
	req Req, more io.Reader, accept func(trust.Holder) error) (*http.Response, error) {
	text, err := json.Marshal(req)
	if err != nil {
		return nil, err
	}
	var body io.Reader = bytes.NewReader(text)
	if more != nil {
		body = io.MultiReader(bytes.NewReader(append(text, '\n')), more)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://prole"+path, body)
	if err != nil {
		return nil, err
	}
	addr := p.Addr
	answer, err := cmp.Or[Network](p.via, Sockets{}).Send(request, addr, cred, accept)
	if err != nil {
		return nil, err
	}
	if answer.StatusCode == http.StatusOK {
		return answer, nil
	}
	defer answer.Body.Close()
	if answer.StatusCode == http.StatusNotFound {
		return nil, fmt.Errorf("call %s at %s: %w", path, addr, ErrUnknownCall)
	}
	var r refusal
	if json.NewDecoder(io.LimitReader(answer.Body, maxBody)).Decode(&r) != nil {
		return nil, fmt.Errorf("%s answered with status %d", addr, answer.StatusCode)
	}
	return nil, refusedError{r.err()}
}

// ErrUnknownCall is the answer of a machine whose release is older than the call.
var ErrUnknownCall = errors.New("the machine has an older release; `prole-image apply` brings it this one")

type refusedError struct{ error }

func (e refusedError) Unwrap() error { return e.error }

// Refused tells the failure that a machine has answered with from a call whose outcome is not known.
func Refused(err error) bool { return errors.As(err, new(refusedError)) }

func (r refusal) err() error {
	if r.Code != "" {
		return &reason.Blocked{Code: r.Code, Detail: r.Detail}
	}
	return errors.New(r.Detail)
}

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
	conn, err := dial(r.Context(), addr, cred, accept)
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

// dial tries again for an operator where a machine hangs up in the handshake, as one does past its limits.
// A machine that is busy would otherwise pass for one that is off.
func dial(ctx context.Context, addr netip.AddrPort, cred *trust.Credential, accept func(trust.Holder) error,
) (net.Conn, error) {
	dialer := tls.Dialer{Config: cred.TLSConfig(accept)}
	for try := 1; ; try++ {
		conn, err := dialer.DialContext(ctx, "tcp", addr.String())
		failed, _ := errors.AsType[*net.OpError](err)
		hungUp := errors.Is(err, io.EOF) || failed != nil && (failed.Op == "read" || failed.Op == "write")
		if !hungUp || cred.Kind != trust.KindOperator || try == connsPerSecond {
			return conn, err
		}
		time.Sleep(time.Second / connsPerSecond) // once ctx has ended, the next try says so
	}
}

func (Sockets) Serve(ctx context.Context, s *Server) error {
	listener, err := net.Listen("tcp", fmt.Sprint(":", Port))
	if err != nil {
		return fmt.Errorf("listen for other machines: %w", err)
	}
	return s.Serve(ctx, listener)
}
