package protocol

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

const (
	maxHeader  = 8 << 10
	maxRequest = 16 << 10
	// readTimeout covers the handshake and the request. An answer may take as long as its work.
	readTimeout = 10 * time.Second
)

// Server answers the protocol. Register its endpoints with Handle, then call Serve.
type Server struct {
	// Credential is asked for at each connection, as it changes when the machine joins.
	Credential func() *trust.Credential
	// Revoked, if set, reports whether the operator of that name has been revoked.
	Revoked func(operator string) bool
	mux     http.ServeMux
}

// Handle makes s answer e with f, for the kinds of caller that e admits.
func (e Endpoint[Req, Resp]) Handle(s *Server, f func(context.Context, trust.Holder, Req) (Resp, error)) {
	route(s, e.path, e.callers, func(ctx context.Context, holder trust.Holder, req Req, w http.ResponseWriter) {
		resp, err := f(ctx, holder, req)
		respond(w, resp, err)
	})
}

// route passes the requests for path to f, once the caller is admitted and the request is read.
func route[Req any](s *Server, path string, callers []trust.Kind,
	f func(context.Context, trust.Holder, Req, http.ResponseWriter)) {
	s.admit(path, callers, func(holder trust.Holder, w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxRequest))
		if req, ok := parse[Req](w, body, err); ok {
			f(r.Context(), holder, req, w)
		}
	})
}

// parse takes the outcome of reading a request, and itself answers one that is unreadable.
func parse[Req any](w http.ResponseWriter, body []byte, readErr error) (req Req, ok bool) {
	err := cmp.Or(readErr, json.Unmarshal(body, &req))
	if err != nil {
		reply(w, http.StatusBadRequest, refusal{Detail: "unreadable request: " + err.Error()})
	}
	return req, err == nil
}

func (s *Server) admit(path string, callers []trust.Kind, f func(trust.Holder, http.ResponseWriter, *http.Request)) {
	s.mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
		switch holder, _ := r.Context().Value(callerKey{}).(trust.Holder); {
		case !slices.Contains(callers, holder.Kind):
			reply(w, http.StatusForbidden, refusal{Detail: fmt.Sprintf("this credential may not call %s", path)})
		case holder.Kind == trust.KindOperator && !s.isOperator(holder):
			detail := fmt.Sprintf("the operator %s has been revoked", holder.Name)
			reply(w, http.StatusForbidden, refusal{Detail: detail})
		default:
			f(holder, w, r)
		}
	})
}

// isOperator is false for one that has been revoked.
func (s *Server) isOperator(h trust.Holder) bool {
	return h.Kind == trust.KindOperator && (s.Revoked == nil || !s.Revoked(h.Name))
}

func newRefusal(err error) refusal {
	if blocked, ok := errors.AsType[*reason.Blocked](err); ok {
		return refusal{blocked.Code, blocked.Detail}
	}
	return refusal{Detail: err.Error()}
}

func respond[Resp any](w http.ResponseWriter, resp Resp, err error) {
	if err == nil {
		reply(w, http.StatusOK, resp)
	} else if r := newRefusal(err); r.Code != "" {
		reply(w, http.StatusConflict, r)
	} else {
		reply(w, http.StatusUnprocessableEntity, r)
	}
}

func reply[T any](w http.ResponseWriter, status int, body T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the caller has gone
}

type callerKey struct{}

// Answer answers one request of a caller who has proved itself. No endpoint admits the zero Holder.
func (s *Server) Answer(w http.ResponseWriter, r *http.Request, caller trust.Holder) {
	s.mux.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callerKey{}, caller)))
}

func (s *Server) Serve(ctx context.Context, l net.Listener) error {
	limited := newLimiter(l)
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			caller, _ := s.Credential().Peer(r.TLS) // zero if the cluster key has changed since the handshake
			if from, err := netip.ParseAddrPort(r.RemoteAddr); err == nil && s.isOperator(caller) {
				limited.refund(from.Addr(), time.Now())
			}
			s.Answer(w, r, caller)
		}),
		ReadHeaderTimeout: readTimeout,
		ReadTimeout:       readTimeout,
		MaxHeaderBytes:    maxHeader,
		// Anyone on the LAN can fail a handshake, and must not fill the journal by it.
		ErrorLog: log.New(io.Discard, "", 0),
	}
	server.SetKeepAlivesEnabled(false)
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	err := server.Serve(tls.NewListener(limited, &tls.Config{
		MinVersion: tls.VersionTLS13,
		GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
			return s.Credential().TLSConfig(nil), nil
		},
	}))
	if errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return err
}

// The limits for each address keep a flood from one machine from using up the
// connections, or the time that handshakes take.
const (
	maxConns        = 512
	maxConnsPerAddr = 8
	connsPerSecond  = 10
	connBurst       = 40
	// maxRates bounds the memory that many addresses can take.
	maxRates = 4096
)

// limiter is a listener that closes the connections past the limits at once.
type limiter struct {
	net.Listener
	mu    sync.Mutex
	total int
	open  map[netip.Addr]int
	rates map[netip.Addr]*rate.Limiter
}

func newLimiter(l net.Listener) *limiter {
	return &limiter{Listener: l, open: map[netip.Addr]int{}, rates: map[netip.Addr]*rate.Limiter{}}
}

func (l *limiter) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		from := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
		if l.take(from, time.Now()) {
			return &countedConn{conn, sync.OnceFunc(func() { l.release(from) })}, nil
		}
		_ = conn.Close()
	}
}

func (l *limiter) take(from netip.Addr, now time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.total >= maxConns || l.open[from] >= maxConnsPerAddr {
		return false
	}
	allowed := l.rateOf(from, now).AllowN(now, 1)
	if allowed {
		l.total++
		l.open[from]++
	}
	return allowed
}

// refund takes a connection out of the rate, since an operator's script makes more of them than a machine may.
func (l *limiter) refund(from netip.Addr, now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.rateOf(from, now).AllowN(now, -1)
}

func (l *limiter) rateOf(from netip.Addr, now time.Time) *rate.Limiter {
	if r := l.rates[from]; r != nil {
		return r
	}
	if len(l.rates) >= maxRates {
		// Those that are forgotten get a fresh burst. A newcomer is never turned away for want of room.
		maps.DeleteFunc(l.rates, func(_ netip.Addr, r *rate.Limiter) bool { return r.TokensAt(now) > connBurst/2 })
		if len(l.rates) > maxRates/2 {
			clear(l.rates)
		}
	}
	l.rates[from] = rate.NewLimiter(connsPerSecond, connBurst)
	return l.rates[from]
}

func (l *limiter) release(from netip.Addr) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.total--
	l.open[from]--
	if l.open[from] == 0 {
		delete(l.open, from)
	}
}

type countedConn struct {
	net.Conn
	release func()
}

func (c *countedConn) Close() error {
	c.release()
	return c.Conn.Close()
}
