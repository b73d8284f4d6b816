//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"strings"
	"time"
)

// The API server believes these headers only from the front proxy's certificate.
const (
	userHeader  = "X-Remote-User"
	groupHeader = "X-Remote-Group"
)

// loadListenerCertificate keeps the file in which k3s caches its serving certificate.
// With a damaged one, k3s never serves.
func (s *server) loadListenerCertificate(ctx context.Context) error {
	return retry(ctx, 2*time.Second, "warning", "Failed to load dynamic-cert.json: ", func() error {
		text, err := readOrCreate(s.tls("dynamic-cert.json"), `{"kind": "Secret"}`)
		return errors.Join(err, json.Unmarshal([]byte(text), new(object)))
	})
}

// listen serves k3s's own endpoints, and the Kubernetes API on every other path.
func (s *server) listen(g *group) error {
	listener, err := net.Listen("tcp", ":"+s.port())
	if err != nil {
		return err
	}
	web := &http.Server{
		Handler: s.routes(),
		TLSConfig: &tls.Config{
			Certificates: []tls.Certificate{s.serving}, ClientAuth: tls.RequestClientCert,
			CurvePreferences: []tls.CurveID{tls.X25519, tls.CurveP256},
		},
		ErrorLog: log.New(io.Discard, "", 0),
	}
	g.parts.Go(func() { g.fail(web.ServeTLS(listener, "", "")) })
	g.parts.Go(func() {
		<-g.ctx.Done()
		web.Close()
	})
	return nil
}

// A guarded handler runs for a caller whose group has been checked.
type guarded func(http.ResponseWriter, *http.Request, identity)

func (s *server) routes() http.Handler {
	mux := http.NewServeMux()
	text := func(body []byte) guarded {
		return func(w http.ResponseWriter, _ *http.Request, _ identity) { _, _ = w.Write(body) }
	}
	open := func(path string, h guarded) {
		mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) { h(w, r, identity{}) })
	}
	agents := func(name string, h guarded) {
		mux.Handle("/v1-k3s/"+name, s.admit(h, "k3s:agent", "system:nodes", "system:bootstrappers"))
	}
	open("/ping", text([]byte("pong")))
	open("/cacerts", text(s.serverCA.bundle))
	mux.Handle("/static/", http.StripPrefix("/static/", http.FileServer(http.Dir(s.data("server/static")))))

	agents("server-ca.crt", text(s.serverCA.bundle))
	agents("client-ca.crt", text(s.clientCA.bundle))
	agents("readyz", s.whenReady(text([]byte("ok"))))
	agents("config", func(w http.ResponseWriter, _ *http.Request, _ identity) { writeJSON(w, s.shared) })
	agents("apiservers", s.whenReady(func(w http.ResponseWriter, _ *http.Request, _ identity) {
		writeJSON(w, s.apiservers.Load())
	}))
	agents("client-kubelet.crt", s.whenReady(s.signKubelet))
	agents("serving-kubelet.crt", s.whenReady(s.signKubelet))
	agents("client-k3s-controller.crt", func(w http.ResponseWriter, r *http.Request, _ identity) {
		sign(w, r, s.clientCA, subject{name: controllerUser, usage: forClient})
	})
	agents("", func(w http.ResponseWriter, r *http.Request, _ identity) { http.NotFound(w, r) })

	mux.Handle("/v1-k3s/server-bootstrap", s.admit(func(w http.ResponseWriter, r *http.Request, _ identity) {
		if s.store == loneStore {
			http.Error(w, "etcd disabled", http.StatusBadRequest)
			return
		}
		http.ServeFile(w, r, s.bootstrapPath())
	}, "k3s:server"))
	mux.Handle("PUT /v1-k3s/token", s.admit(s.rotateToken, "k3s:server"))
	mux.Handle("/db/info", s.admit(func(w http.ResponseWriter, r *http.Request, _ identity) {
		members, err := s.members(r.Context())
		if err != nil {
			http.Error(w, "failed to get etcd MemberList: "+err.Error(), http.StatusInternalServerError)
			return
		}
		writeJSON(w, memberList{members})
	}, "k3s:server"))
	mux.Handle("/", s.apiProxy())
	return mux
}

func writeJSON(w http.ResponseWriter, v any) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(v)
}

func (s *server) whenReady(h guarded) guarded {
	return func(w http.ResponseWriter, r *http.Request, who identity) {
		if !s.ready.Load() {
			http.Error(w, "runtime core not ready", http.StatusServiceUnavailable)
			return
		}
		h(w, r, who)
	}
}

// admit answers 401 to bad credentials, and 403 to none or the wrong group.
func (s *server) admit(h guarded, groups ...string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		who, known := s.authenticate(r)
		switch {
		case !known && (r.Header.Get("Authorization") != "" || len(r.TLS.PeerCertificates) > 0):
			http.Error(w, "not authorized", http.StatusUnauthorized)
		case !slices.ContainsFunc(who.Groups, func(g string) bool { return slices.Contains(groups, g) }):
			http.Error(w, "forbidden", http.StatusForbidden)
		default:
			h(w, r, who)
		}
	})
}

// authenticate tries a password, then a certificate, then a bearer token. The
// real API server checks the last, with its expiry and its groups.
func (s *server) authenticate(r *http.Request) (identity, bool) {
	switch user, password, _ := r.BasicAuth(); {
	case user == "server" && password == s.serverPassword():
		return identity{user, []string{"k3s:server"}}, true
	case user == "node" && password == s.agentPassword:
		return identity{user, []string{"k3s:agent"}}, true
	}
	if who, ok := s.certified(r); ok {
		return who, true
	}
	bearer, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	if !ok || !s.ready.Load() {
		return identity{}, false
	}
	var review tokenReview
	review.Spec.Token = bearer
	err := s.api.post(r.Context(), "/apis/authentication.k8s.io/v1/tokenreviews", review, &review)
	return review.Status.User, err == nil && review.Status.Authenticated
}

// certified returns the identity in the caller's certificate, if the client CA signed it.
func (s *server) certified(r *http.Request) (identity, bool) {
	if len(r.TLS.PeerCertificates) == 0 {
		return identity{}, false
	}
	leaf, roots := r.TLS.PeerCertificates[0], x509.NewCertPool()
	roots.AddCert(s.clientCA.pair.Leaf)
	if _, err := leaf.Verify(x509.VerifyOptions{Roots: roots, KeyUsages: forClient}); err != nil {
		return identity{}, false
	}
	return identity{leaf.Subject.CommonName, leaf.Subject.Organization}, true
}

// apiProxy authenticates callers with a certificate. The others reach the API
// server over a connection that has none, to be checked by their token alone.
func (s *server) apiProxy() http.Handler {
	proxy := func(own ...tls.Certificate) *httputil.ReverseProxy {
		return &httputil.ReverseProxy{
			Transport:     newTransport(trusting(s.serverCA.bundle, own...)),
			FlushInterval: -1,
			ErrorLog:      log.New(io.Discard, "", 0),
			Rewrite: func(r *httputil.ProxyRequest) {
				r.Out.URL.Scheme, r.Out.URL.Host = "https", "127.0.0.1:"+s.apiPort()
			},
			ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) {
				http.Error(w, "apiserver not ready", http.StatusServiceUnavailable)
			},
		}
	}
	authenticated, plain := proxy(s.frontProxy), proxy()
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		who, ok := s.certified(r)
		switch {
		case !s.ready.Load():
			http.Error(w, "apiserver not ready", http.StatusServiceUnavailable)
		case ok:
			r.Header[userHeader], r.Header[groupHeader] = []string{who.Username}, who.Groups
			authenticated.ServeHTTP(w, r)
		default:
			plain.ServeHTTP(w, r)
		}
	})
}
