package protocol

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"time"

	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Upload is an operator's call whose request, one line of JSON, is followed by bytes of any length.
type Upload[Request, Response any] struct{ path string }

// uploadIdle is how long an upload may stand still.
const uploadIdle = time.Minute

// Handle makes s answer e with f.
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
