package protocol

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"time"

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
func (e Endpoint[Request, Response]) Handle(s *Server, f func(context.Context, trust.Holder, Request) (Response, error)) {
	route(s, e.path, e.callers, func(ctx context.Context, holder trust.Holder, req Request, w http.ResponseWriter) {
		if resp, err := f(ctx, holder, req); err != nil {
			refuse(w, err)
		} else {
			reply(w, http.StatusOK, resp)
		}
	})
}

// route passes the requests for path to f, once the caller is admitted and the request is read.
func route[Request any](s *Server, path string, callers []trust.Kind, f func(context.Context, trust.Holder, Request, http.ResponseWriter)) {
	s.admit(path, callers, func(holder trust.Holder, w http.ResponseWriter, r *http.Request) {
		var req Request
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxRequest))
		if err == nil {
			err = json.Unmarshal(body, &req)
		}
		if err != nil {
			reply(w, http.StatusBadRequest, refusal{Detail: "unreadable request: " + err.Error()})
			return
		}
		f(r.Context(), holder, req, w)
	})
}

func (s *Server) admit(path string, callers []trust.Kind, f func(trust.Holder, http.ResponseWriter, *http.Request)) {
	s.mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
		switch holder, err := s.Credential().Peer(r.TLS); {
		case err != nil || !slices.Contains(callers, holder.Kind):
			reply(w, http.StatusForbidden, refusal{Detail: fmt.Sprintf("this credential may not call %s", path)})
		case holder.Kind == trust.KindOperator && s.Revoked != nil && s.Revoked(holder.Name):
			reply(w, http.StatusForbidden, refusal{Detail: fmt.Sprintf("the operator %s has been revoked", holder.Name)})
		default:
			f(holder, w, r)
		}
	})
}

func newRefusal(err error) refusal {
	if blocked, ok := errors.AsType[*reason.Blocked](err); ok {
		return refusal{blocked.Code, blocked.Detail}
	}
	return refusal{Detail: err.Error()}
}

func refuse(w http.ResponseWriter, err error) {
	if r := newRefusal(err); r.Code != "" {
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

// ServeHTTP answers one request, whose TLS state has the caller's certificates.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) { s.mux.ServeHTTP(w, r) }

// Serve answers on l until ctx ends.
func (s *Server) Serve(ctx context.Context, l net.Listener) error {
	server := &http.Server{
		Handler:           s,
		ReadHeaderTimeout: readTimeout,
		ReadTimeout:       readTimeout,
		MaxHeaderBytes:    maxHeader,
		// Anyone on the LAN can fail a handshake, and must not fill the journal by it.
		ErrorLog: log.New(io.Discard, "", 0),
	}
	server.SetKeepAlivesEnabled(false)
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	err := server.Serve(tls.NewListener(newLimiter(l), &tls.Config{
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
