package download

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// The failures that callers tell apart, with errors.Is.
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

	portalHint = "a proxy or a login page may be answering in the site's place; open the URL in a browser"
)

// transient marks a failure that another attempt may not meet.
type transient struct{ error }

func (t transient) Unwrap() error { return t.error }

// unanswered is a request that got no response at all.
type unanswered struct {
	host  string
	cause error
}

func (u unanswered) Error() string   { return fmt.Sprintf("%s %v: %v", u.host, ErrUnreachable, u.cause) }
func (u unanswered) Unwrap() []error { return []error{ErrUnreachable, u.cause} }

// retry runs attempt until it succeeds, fails for good or has used up its tries.
func (c *Client) retry(ctx context.Context, address string, attempt func(*request) error) error {
	if err := c.attempts(ctx, address, attempt); err != nil {
		return fmt.Errorf("download %s: %w", Redact(address), err)
	}
	return nil
}

func (c *Client) attempts(ctx context.Context, address string, attempt func(*request) error) error {
	u, err := parseURL(address)
	if err != nil {
		return err
	}
	if u, err = c.route(u); err != nil {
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
			return hint.With(fmt.Errorf("%w (tried %d times)", err, n), "try again later; a download goes on from where it stopped")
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
	case code == http.StatusRequestTimeout || code == http.StatusTooManyRequests || code >= http.StatusInternalServerError:
		return transient{err}
	}
	return err
}

func tooLarge(limit int64) error {
	return fmt.Errorf("it is larger than the limit of %d MiB", limit>>20)
}
