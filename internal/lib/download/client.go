// Package download fetches files over HTTP, checks them, and keeps them in a
// cache that several processes may share. The node links it too, so it stays small.
package download

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// MirrorEnv names the variable that callers read into Client.Mirror.
const MirrorEnv = "PROLE_MIRROR"

const (
	maxDocument    = 8 << 20
	maxRedirects   = 10
	connectTimeout = 15 * time.Second
	defaultStall   = 60 * time.Second
)

// Client makes requests, through the proxy that the environment names. The zero value is ready.
type Client struct {
	// Mirror, if set, serves https://SITE/PATH as Mirror/SITE/PATH.
	Mirror   string
	Progress Progress
	// RetryDelay is the first pause between attempts, which then doubles. Zero means half a second.
	RetryDelay time.Duration
	// HTTP, if set, takes the place of the connections.
	HTTP http.RoundTripper

	stall time.Duration
}

var transport = &http.Transport{
	Proxy:               http.ProxyFromEnvironment,
	DialContext:         (&net.Dialer{Timeout: connectTimeout}).DialContext,
	TLSHandshakeTimeout: connectTimeout,
	IdleConnTimeout:     30 * time.Second,
	// Checksums and ranges are of the bytes as published.
	DisableCompression: true,
}

// Get returns a small document, such as a directory listing.
func (c *Client) Get(ctx context.Context, address string) ([]byte, error) {
	var data []byte
	err := c.retry(ctx, address, func(r *request) error {
		resp, err := r.send(ctx)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK {
			return statusError(resp)
		}
		data, err = io.ReadAll(io.LimitReader(resp.Body, maxDocument+1))
		if err != nil {
			return transient{fmt.Errorf("the download was cut short: %w", err)}
		}
		if len(data) > maxDocument {
			return tooLarge(maxDocument)
		}
		return nil
	})
	return data, err
}

// Location returns where address redirects to, without going there.
func (c *Client) Location(ctx context.Context, address string) (*url.URL, error) {
	var to *url.URL
	err := c.retry(ctx, address, func(r *request) error {
		r.stay = true
		resp, err := r.send(ctx)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if resp.StatusCode >= http.StatusBadRequest {
			return statusError(resp)
		}
		to, err = resp.Location()
		if err != nil {
			return hint.With(errors.New("the server sent a page, not a redirect"), PortalHint)
		}
		return nil
	})
	return to, err
}

// Redact returns address without the parts that may hold a credential.
func Redact(address string) string {
	u, err := parseURL(address)
	if err != nil {
		return "the URL"
	}
	return (&url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path, RawPath: u.RawPath}).String()
}

// parseURL does not quote a bad URL, in which a password cannot be told from the rest.
func parseURL(address string) (*url.URL, error) {
	u, err := url.Parse(address)
	if err != nil || u.Host == "" || (u.Scheme != "http" && u.Scheme != "https") {
		return nil, hint.Usage(hint.With(errors.New("it is not a valid http or https URL"),
			"write it as https://HOST/PATH, with any special character of a password percent-encoded"))
	}
	return u, nil
}

// route returns the URL to ask for u. The site's credentials are not for the mirror.
func (c *Client) route(u *url.URL) (*url.URL, error) {
	if c.Mirror == "" {
		return u, nil
	}
	mirror, err := parseURL(c.Mirror)
	if err != nil {
		return nil, fmt.Errorf("use the mirror (%s): %w", MirrorEnv, err)
	}
	if u.Scheme != "https" || u.Host == mirror.Host {
		return u, nil
	}
	mirror.RawPath = strings.TrimSuffix(mirror.EscapedPath(), "/") + "/" + u.Host + u.EscapedPath()
	mirror.Path = strings.TrimSuffix(mirror.Path, "/") + "/" + u.Host + u.Path
	mirror.RawQuery = u.RawQuery
	return mirror, nil
}

// request is one attempt.
type request struct {
	client *Client
	url    *url.URL
	header http.Header
	// stay stops at the first redirect.
	stay bool
	// checked says that a checksum guards the content, so any transport will do.
	checked bool

	// answered and advanced tell the retry loop how far the attempt got.
	answered, advanced bool
}

// send returns a response whose body fails, rather than hangs, when the server goes quiet.
func (r *request) send(ctx context.Context) (*http.Response, error) {
	timeout := cmp.Or(r.client.stall, defaultStall)
	ctx, cancel := context.WithCancelCause(ctx)
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, r.url.String(), nil)
	if err != nil {
		cancel(nil)
		return nil, withoutURL(err)
	}
	req.Header = r.header
	req.Header.Set("User-Agent", "prole-image")

	timer := time.AfterFunc(timeout, func() { cancel(fmt.Errorf("no data came for %s", timeout)) })
	defer timer.Stop()
	var refused error
	host := req.URL.Host
	connect := cmp.Or[http.RoundTripper](r.client.HTTP, transport)
	client := http.Client{Transport: connect, CheckRedirect: func(next *http.Request, via []*http.Request) error {
		if r.stay {
			return http.ErrUseLastResponse
		}
		refused = r.follow(next, via)
		host = next.URL.Host
		return refused
	}}
	resp, err := client.Do(req)
	if err != nil {
		cancel(nil)
		if refused != nil {
			return nil, refused
		}
		return nil, transient{fmt.Errorf("%s %w: %w", host, ErrUnreachable, withoutURL(err))}
	}
	r.answered = true
	resp.Body = &watchedBody{resp.Body, timer, timeout, cancel}
	return resp, nil
}

func (r *request) follow(next *http.Request, via []*http.Request) error {
	if len(via) >= maxRedirects {
		return errors.New("the server redirects without end")
	}
	if via[len(via)-1].URL.Scheme == "https" && next.URL.Scheme != "https" && !r.checked {
		return fmt.Errorf("the server redirects to %s, which is not secure", Redact(next.URL.String()))
	}
	routed, err := r.client.route(next.URL)
	if err != nil {
		return err
	}
	next.URL = routed
	next.Header.Del("Referer") // it would carry a signed query to another host
	return nil
}

func withoutURL(err error) error {
	if u, ok := errors.AsType[*url.Error](err); ok {
		return u.Err
	}
	return err
}

// watchedBody times each read alone, so that a slow disk is not taken for a stall.
type watchedBody struct {
	io.ReadCloser
	timer   *time.Timer
	timeout time.Duration
	cancel  context.CancelCauseFunc
}

func (b *watchedBody) Read(p []byte) (int, error) {
	b.timer.Reset(b.timeout)
	defer b.timer.Stop()
	return b.ReadCloser.Read(p)
}

func (b *watchedBody) Close() error {
	defer b.cancel(nil)
	return b.ReadCloser.Close()
}
