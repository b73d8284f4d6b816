// Package site is a web server on loopback that stands in for the vendors'
// download sites. Give its URL to the product as the mirror.
//
// It spells out the sites' layouts itself and takes none from the product, so
// that it cannot agree with the product's mistakes.
package site

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"html"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

// Fault is a way for a response to go wrong.
type Fault int

// The faults.
const (
	Cut         Fault = iota + 1 // the connection closes half way through the body
	HTML                         // a login page comes with status 200
	Unavailable                  // status 503
	Corrupt                      // one byte differs, so the published checksum is wrong
	Stall                        // half the body comes, and then nothing
)

// Always, as the count for Fail, never runs out.
const Always = -1

// Request is a request that the site has seen.
type Request struct {
	// Path is "/HOST/PATH", decoded.
	Path  string
	Range string
}

// Site serves https://HOST/PATH as URL/HOST/PATH.
type Site struct {
	URL string

	t         testing.TB
	mu        sync.Mutex
	files     map[string][]byte
	tags      map[string]string
	redirects map[string]string
	faults    []*fault
	requests  []Request
	releases  int
	limit     float64
}

type fault struct {
	suffix string
	kind   Fault
	left   int
}

// New starts an empty site, which stops with the test.
func New(t testing.TB) *Site {
	s := &Site{t: t, files: map[string][]byte{}, tags: map[string]string{}, redirects: map[string]string{}}
	server := httptest.NewServer(http.HandlerFunc(s.serve))
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	s.URL = server.URL
	return s
}

func pathOf(url string) string { return strings.TrimPrefix(url, "https:/") }

// Put publishes data at an https URL, given without percent-encoding.
func (s *Site) Put(url string, data []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.files[pathOf(url)], s.tags[pathOf(url)] = data, fmt.Sprintf(`"%.8x"`, sha256.Sum256(data))
}

// Remove withdraws what is published at url.
func (s *Site) Remove(url string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.files, pathOf(url))
}

// Redirect makes one URL answer 302 with another.
func (s *Site) Redirect(from, to string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.redirects[pathOf(from)] = to
}

// Fail spoils the next responses, so many times, for files whose path ends in suffix.
func (s *Site) Fail(suffix string, kind Fault, times int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.faults = append(s.faults, &fault{suffix, kind, times})
}

// Limit holds each response to so many bytes a second.
func (s *Site) Limit(bytesPerSecond float64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.limit = bytesPerSecond
}

// paced is a response that never runs ahead of its limit.
type paced struct {
	http.ResponseWriter
	limit float64
	due   time.Time
}

func (p *paced) Write(data []byte) (int, error) {
	p.due = p.due.Add(time.Duration(float64(len(data)) / p.limit * float64(time.Second)))
	if early := time.Until(p.due); early > 10*time.Millisecond { // shorter sleeps cost more than the copying
		time.Sleep(early)
	}
	return p.ResponseWriter.Write(data)
}

// ClearFaults ends all faults.
func (s *Site) ClearFaults() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.faults = nil
}

// Requests returns every request so far, in order.
func (s *Site) Requests() []Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

// answer is what the site has for one request.
type answer struct {
	data     []byte
	tag      string
	limit    float64
	found    bool
	redirect string
	fault    Fault
}

func (s *Site) lookup(r *http.Request) answer {
	s.mu.Lock()
	defer s.mu.Unlock()
	path := r.URL.Path
	s.requests = append(s.requests, Request{path, r.Header.Get("Range")})
	a := answer{redirect: s.redirects[path], tag: s.tags[path], limit: s.limit}
	a.data, a.found = s.files[path]
	if !a.found && strings.HasSuffix(path, "/") {
		a.data, a.found = s.listing(path)
	}
	for _, f := range s.faults {
		// A fault in the body waits for the request that has one.
		if f.left != 0 && strings.HasSuffix(path, f.suffix) && (a.found || f.kind == HTML || f.kind == Unavailable) {
			f.left--
			a.fault = f.kind
			break
		}
	}
	return a
}

// listing is a directory page in the manner of Apache's.
func (s *Site) listing(dir string) (page []byte, found bool) {
	names := map[string]bool{}
	for path := range s.files {
		if rest, ok := strings.CutPrefix(path, dir); ok {
			names[strings.SplitAfter(rest, "/")[0]] = true
		}
	}
	page = fmt.Appendf(nil,
		"<!DOCTYPE HTML PUBLIC \"-//W3C//DTD HTML 3.2 Final//EN\">\n<html><body><h1>Index of %s</h1><table>\n"+
			"<tr><th><a href=\"?C=N;O=D\">Name</a></th></tr>\n<tr><td><a href=\"../\">Parent Directory</a></td></tr>\n",
		html.EscapeString(dir))
	for _, name := range slices.Sorted(maps.Keys(names)) {
		page = fmt.Appendf(page, "<tr><td><a href=\"%s\">%.20[1]s..&gt;</a></td></tr>\n", html.EscapeString(name))
	}
	return append(page, "</table></body></html>\n"...), len(names) > 0
}

func (s *Site) serve(w http.ResponseWriter, r *http.Request) {
	a := s.lookup(r)
	switch {
	case a.fault == Unavailable:
		http.Error(w, "try later", http.StatusServiceUnavailable)
	case a.fault == HTML:
		fmt.Fprint(w, "<!DOCTYPE html>\n<html><body>Please sign in to use this network.</body></html>\n")
	case a.redirect != "":
		http.Redirect(w, r, a.redirect, http.StatusFound)
	case !a.found:
		http.NotFound(w, r)
	default:
		w.Header().Set("ETag", a.tag)
		if a.fault == Corrupt && len(a.data) > 0 {
			a.data = bytes.Clone(a.data)
			a.data[len(a.data)-1] ^= 1
		}
		if a.fault == Cut || a.fault == Stall {
			serveHalf(w, r, a)
			return
		}
		if a.limit > 0 {
			w = &paced{w, a.limit, time.Now()}
		}
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(a.data))
	}
}

func serveHalf(w http.ResponseWriter, r *http.Request, a answer) {
	whole := httptest.NewRecorder()
	maps.Copy(whole.Header(), w.Header())
	http.ServeContent(whole, r, "", time.Time{}, bytes.NewReader(a.data))
	maps.Copy(w.Header(), whole.Header())
	w.WriteHeader(whole.Code)
	_, _ = w.Write(whole.Body.Next(whole.Body.Len() / 2))
	_ = http.NewResponseController(w).Flush()
	if a.fault == Stall {
		<-r.Context().Done()
	}
	panic(http.ErrAbortHandler)
}
