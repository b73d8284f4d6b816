//go:build linux

package sim

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/prole-image/prole-image/internal/shared/trust"
)

const (
	// arpTimeout is how long it takes to learn that no machine has an address.
	arpTimeout = 3 * time.Second
	// tcpTimeout is how long keep-alives take to end a connection whose other end has gone.
	tcpTimeout = 150 * time.Second
)

func netError(op string, errno syscall.Errno) error {
	return &net.OpError{Op: op, Net: "tcp", Err: errno}
}

// failAfter is the end of a call that gets no answer.
func failAfter(ctx context.Context, d time.Duration, err error) (*http.Response, error) {
	sleep(ctx, d)
	return nil, cmp.Or(ctx.Err(), err)
}

// Send hands a request to the handler. In place of TLS, each end is told the other's holder, which was verified when
// that credential was read.
func (p port) Send(r *http.Request, addr netip.AddrPort, cred *trust.Credential,
	accept func(trust.Holder) error) (*http.Response, error) {
	w, ctx := p.w, r.Context()
	if !sleep(ctx, w.latency()) || p.p != nil && p.p.ctx.Err() != nil {
		return nil, cmp.Or(ctx.Err(), context.Canceled)
	}
	if p.p != nil {
		w.note(func() { w.lan.connections++ })
	}
	m := w.reach(p.machine(), addr.Addr())
	if m == nil {
		return failAfter(ctx, arpTimeout, netError("dial", syscall.EHOSTUNREACH))
	}
	if w.loses("a request is lost", 1) {
		return failAfter(ctx, tcpTimeout, netError("dial", syscall.ETIMEDOUT))
	}
	s := m.get()
	if s.listener == nil {
		return nil, netError("dial", syscall.ECONNREFUSED)
	}
	theirs := s.listener.Credential()
	if theirs.KeyFingerprint() != cred.KeyFingerprint() {
		return nil, trust.ErrForeign
	}
	if err := accept(theirs.Holder); err != nil {
		return nil, err
	}
	if r.URL.Path == followPath {
		s.boot.follows.Store(true)
	}
	answer, err := s.listener.call(r, cred.Holder)
	cutOff := m.get().boot != s.boot || w.reach(p.machine(), m.Addr) == nil
	if !cutOff && !w.loses("an answer is lost", 1) {
		return answer, err
	}
	if err == nil {
		_ = answer.Body.Close()
	}
	return failAfter(ctx, tcpTimeout, netError("read", syscall.ETIMEDOUT))
}

// call runs the handler beside the caller, and returns once it has begun its answer.
func (l *listener) call(r *http.Request, caller trust.Holder) (*http.Response, error) {
	ctx, hangUp := context.WithCancel(l.ctx)
	body, pipe := io.Pipe()
	w := &answerWriter{pipe: pipe, begun: make(chan struct{})}
	w.answer = http.Response{Header: http.Header{}, Trailer: http.Header{}, Body: body}
	failure := func() error { return cmp.Or(r.Context().Err(), netError("read", syscall.ECONNRESET)) }
	stopCaller := context.AfterFunc(r.Context(), hangUp)
	stopPipe := context.AfterFunc(ctx, func() { _ = pipe.CloseWithError(failure()) })
	go func() {
		l.Answer(w, r.WithContext(ctx), caller)
		stopCaller()
		if stopPipe() {
			w.end()
		}
		hangUp()
	}()
	select {
	case <-w.begun:
	case <-ctx.Done():
	}
	select {
	case <-w.begun:
		if l.ctx.Err() == nil && r.Context().Err() == nil {
			return &w.answer, nil
		}
	default:
	}
	return nil, failure()
}

// answerWriter passes an answer on as it is written.
type answerWriter struct {
	answer http.Response
	pipe   *io.PipeWriter
	begun  chan struct{}
	// stalled is the write deadline.
	stalled *time.Timer
}

func (w *answerWriter) Header() http.Header { return w.answer.Header }

func (w *answerWriter) WriteHeader(status int) {
	if w.answer.StatusCode == 0 {
		w.answer.StatusCode = status
		close(w.begun)
	}
}

func (w *answerWriter) Write(p []byte) (int, error) {
	w.WriteHeader(http.StatusOK)
	return w.pipe.Write(p)
}

func (w *answerWriter) end() {
	w.WriteHeader(http.StatusOK)
	for key, values := range w.answer.Header {
		if name, ok := strings.CutPrefix(key, http.TrailerPrefix); ok {
			w.answer.Trailer[http.CanonicalHeaderKey(name)] = values
		}
	}
	_ = w.pipe.Close()
}

func (*answerWriter) Flush()                          {}
func (*answerWriter) SetReadDeadline(time.Time) error { return nil }

func (w *answerWriter) SetWriteDeadline(t time.Time) error {
	if w.stalled != nil {
		w.stalled.Stop()
	}
	w.stalled = time.AfterFunc(time.Until(t), func() { _ = w.pipe.CloseWithError(os.ErrDeadlineExceeded) })
	return nil
}

// ask is the simulation's own look at a node, which takes no time.
func ask[Answer any](m *Machine, path string) (a Answer, _ error) {
	l := m.get().listener
	if l == nil {
		return a, fmt.Errorf("%s does not answer", m)
	}
	r, err := http.NewRequest(http.MethodPost, path, strings.NewReader("{}"))
	if err != nil {
		return a, err
	}
	answer, err := l.call(r, m.w.Owner.cred.Holder)
	if err != nil {
		return a, err
	}
	defer answer.Body.Close()
	if answer.StatusCode != http.StatusOK {
		return a, fmt.Errorf("%s answers %s with status %d", m, path, answer.StatusCode)
	}
	err = json.NewDecoder(answer.Body).Decode(&a)
	return a, err
}
