package protocol

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"time"

	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Stream is a call whose answer is bytes of any length, which arrive as they are written.
type Stream[Request any] struct {
	path    string
	callers []trust.Kind
}

const (
	// failureTrailer carries the refusal of a handler that had begun to answer.
	failureTrailer = "Prole-Failure"
	// maxFailure keeps that trailer, in characters, within what net/http reads.
	maxFailure = 500
)

// Handle makes s answer e with f, for the kinds of caller that e admits. The context ends when the caller hangs up.
//
// The first write, even an empty one, lets Open return. An error before it comes from Open, and one after it from Read.
func (e Stream[Req]) Handle(s *Server, f func(context.Context, trust.Holder, Req, io.Writer) error) {
	route(s, e.path, e.callers, func(ctx context.Context, holder trust.Holder, req Req, w http.ResponseWriter) {
		w.Header().Set("Content-Type", "application/octet-stream")
		out := &streamWriter{w: w}
		switch err := f(ctx, holder, req, out); {
		case err == nil:
		case !out.begun:
			respond(w, None{}, err)
		default:
			r := newRefusal(err)
			r.Detail = text.Printable(fmt.Sprintf("%.*s", maxFailure, r.Detail))
			failure, _ := json.Marshal(r) // two strings
			w.Header().Set(http.TrailerPrefix+failureTrailer, string(failure))
		}
	})
}

type streamWriter struct {
	w     http.ResponseWriter
	begun bool
	stall time.Duration
}

// HangUpAfter makes a write to a handler's w fail if the caller takes nothing for that long.
func HangUpAfter(w io.Writer, stall time.Duration) { w.(*streamWriter).stall = stall }

func (s *streamWriter) Write(p []byte) (int, error) {
	s.begun = true
	if s.stall > 0 {
		_ = http.NewResponseController(s.w).SetWriteDeadline(time.Now().Add(s.stall)) // the write fails too
	}
	n, err := s.w.Write(p)
	if err != nil {
		return n, err
	}
	return n, http.NewResponseController(s.w).Flush()
}

// Open makes the call to p. It sends nothing unless p still shows the key that it was greeted with.
// The reader gives io.EOF only after a whole answer. Closing it, or the end of ctx, hangs up.
//
// Without a deadline in ctx the answer must begin within the time of an ordinary call, and may then last for ever.
func (e Stream[Req]) Open(ctx context.Context, cred *trust.Credential, p Peer, req Req) (io.ReadCloser, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	if _, ok := ctx.Deadline(); !ok {
		defer time.AfterFunc(callTimeout, func() { cancel(context.DeadlineExceeded) }).Stop()
	}
	answer, err := post(ctx, cred, p, e.path, req, nil, p.unchanged) //nolint:bodyclose // the reader closes it
	if err != nil {
		cancel(nil)
		return nil, err
	}
	return &streamReader{answer, p.Addr, cancel}, nil
}

type streamReader struct {
	answer *http.Response
	from   netip.AddrPort
	cancel context.CancelCauseFunc
}

func (s *streamReader) Read(p []byte) (int, error) {
	n, err := s.answer.Body.Read(p)
	if errors.Is(err, io.EOF) {
		failure := s.answer.Trailer.Get(failureTrailer)
		if failure == "" {
			return n, io.EOF
		}
		var r refusal
		err = json.Unmarshal([]byte(failure), &r)
		if err == nil {
			return n, r.err()
		}
	}
	if err != nil {
		return n, fmt.Errorf("read the answer of %s: %w", s.from, err)
	}
	return n, nil
}

func (s *streamReader) Close() error {
	defer s.cancel(nil)
	return s.answer.Body.Close()
}

// Upload is an operator's call whose request, one line of JSON, is followed by bytes of any length.
type Upload[Request, Response any] struct{ path string }

// uploadIdle is how long an upload may stand still.
const uploadIdle = time.Minute

func (e Upload[Req, Resp]) Handle(s *Server, f func(context.Context, trust.Holder, Req, io.Reader) (Resp, error)) {
	s.admit(e.path, operators, func(holder trust.Holder, w http.ResponseWriter, r *http.Request) {
		body := bufio.NewReaderSize(&idleBody{body: r.Body, conn: http.NewResponseController(w)}, maxRequest)
		line, err := body.ReadSlice('\n')
		if req, ok := parse[Req](w, line, err); ok {
			resp, err := f(r.Context(), holder, req, body)
			if err != nil {
				_, _ = io.Copy(io.Discard, body) // or the caller would see a broken connection, and not the reason
			}
			respond(w, resp, err)
		}
	})
}

// idleBody fails a read that stands still for uploadIdle.
type idleBody struct {
	body io.Reader
	conn *http.ResponseController
	err  error
}

func (b *idleBody) Read(p []byte) (n int, _ error) {
	// A deadline that is set after the end would cut the answer short.
	if b.err == nil {
		b.err = b.conn.SetReadDeadline(time.Now().Add(uploadIdle))
	}
	if b.err == nil {
		n, b.err = b.body.Read(p)
	}
	return n, b.err
}

// Send makes the call to p. It sends nothing unless p still shows the key that it was greeted with.
func (e Upload[Req, Resp]) Send(ctx context.Context, cred *trust.Credential, p Peer,
	req Req, body io.Reader) (Resp, error) {
	return exchange[Resp](ctx, cred, p, e.path, req, body, p.unchanged)
}
