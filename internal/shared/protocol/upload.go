package protocol

import (
	"bufio"
	"context"
	"encoding/json"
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
func (e Upload[Request, Response]) Handle(s *Server, f func(context.Context, trust.Holder, Request, io.Reader) (Response, error)) {
	s.admit(e.path, operators, func(holder trust.Holder, w http.ResponseWriter, r *http.Request) {
		body := bufio.NewReaderSize(&patientBody{body: r.Body, conn: http.NewResponseController(w)}, maxRequest)
		var req Request
		line, err := body.ReadSlice('\n')
		if err == nil {
			err = json.Unmarshal(line, &req)
		}
		if err != nil {
			reply(w, http.StatusBadRequest, refusal{Detail: "unreadable request: " + err.Error()})
			return
		}
		resp, err := f(r.Context(), holder, req, body)
		if err != nil {
			_, _ = io.Copy(io.Discard, body) // or the caller would see a broken connection, and not the reason
			refuse(w, err)
			return
		}
		reply(w, http.StatusOK, resp)
	})
}

type patientBody struct {
	body io.Reader
	conn *http.ResponseController
	err  error
}

func (b *patientBody) Read(p []byte) (n int, _ error) {
	// A deadline that is set after the end would cut the answer short.
	if b.err == nil {
		if b.err = b.conn.SetReadDeadline(time.Now().Add(uploadIdle)); b.err == nil {
			n, b.err = b.body.Read(p)
		}
	}
	return n, b.err
}

// Send makes the call to p. It sends nothing unless p still shows the key that it was greeted with.
func (e Upload[Request, Response]) Send(ctx context.Context, cred *trust.Credential, p Peer, req Request, body io.Reader) (resp Response, err error) {
	answer, err := post(ctx, cred, p, e.path, req, body, p.unchanged) //nolint:bodyclose // decode closes it
	if err != nil {
		return resp, err
	}
	return decode[Response](answer, p.Addr)
}
