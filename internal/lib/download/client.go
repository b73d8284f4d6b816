// Package download fetches files over HTTP, checks them, and keeps them in a
// cache that several processes may share. The node links it too, so it stays small.
package download

import (
	"cmp"
	"context"
	"crypto/tls"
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

var (
	ErrUnreachable = errors.New("cannot be reached")
	ErrNotFound    = errors.New("the server has no such file")
	ErrChecksum    = errors.New("the checksum does not match")
)

const (
	// An attempt that brings new bytes counts only against maxAttempts.
	maxFruitless  = 5
	maxAttempts   = 50
	maxUnanswered = 2

	// PortalHint is the next step when a site sends a page that it should not.
	PortalHint = "a proxy or a login page may be answering in the site's place; open the URL in a browser"
)

// Instead tells the user what else to do, if err says that a site cannot be reached. Any other err stays as it is.
func Instead(err error, alternative string) error {
	if errors.Is(err, ErrUnreachable) {
		return hint.With(err, "check the network or the proxy; or %s", alternative)
	}
	return err
}

// transient marks a failure that another attempt may not meet.
type transient struct{ error }

func (t transient) Unwrap() error { return t.error }

// retry runs attempt until it succeeds, fails for good or has used up its tries.
func (c *Client) retry(ctx context.Context, address string, attempt func(*request) error) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("download %s: %w", Redact(address), err)
		}
	}()
	u, err := parseURL(address)
	if err != nil {
		return err
	}
	u, err = c.route(u)
	if err != nil {
		return err
	}
	fruitless, everAnswered := 0, false
	for n := 1; ; n++ {
		r := &request{client: c, url: u, header: http.Header{}}
		err := attempt(r)
		if err == nil {
			return nil
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if _, ok := errors.AsType[transient](err); !ok {
			return err
		}
		if r.advanced {
			fruitless = 0
		}
		fruitless++
		everAnswered = everAnswered || r.answered
		if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
			return hint.With(err, "check this machine's clock and its CA certificates")
		}
		// A host that has never answered is not worth a long wait; one that has may be back.
		if _, noName := errors.AsType[*net.DNSError](err); !everAnswered && (noName || n == maxUnanswered) {
			return hint.With(err, "check the network and HTTPS_PROXY, or set %s to a mirror", MirrorEnv)
		}
		if fruitless == maxFruitless || n == maxAttempts {
			return hint.With(fmt.Errorf("%w (tried %d times)", err, n),
				"try again later; a download goes on from where it stopped")
		}
		select {
		case <-time.After(cmp.Or(c.RetryDelay, 500*time.Millisecond) << (fruitless - 1)):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func statusError(resp *http.Response) error {
	code := resp.StatusCode
	err := fmt.Errorf("the server answered %d %s", code, http.StatusText(code))
	switch {
	case code == http.StatusNotFound || code == http.StatusGone:
		return fmt.Errorf("%w (%d)", ErrNotFound, code)
	case code == http.StatusUnauthorized || code == http.StatusForbidden || code == http.StatusProxyAuthRequired:
		return hint.With(err, "check the credentials in the URL, and any proxy")
	case code == http.StatusRequestTimeout, code == http.StatusTooManyRequests, code >= http.StatusInternalServerError:
		return transient{err}
	}
	return err
}

func tooLarge(limit int64) error {
	return fmt.Errorf("it is larger than the limit of %d MiB", limit>>20)
}
