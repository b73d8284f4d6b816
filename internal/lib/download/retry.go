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
