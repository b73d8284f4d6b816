//go:build linux

package uplink

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/tailnet"
)

const (
	statusTimeout = 10 * time.Second
	// loginTimeout only ends our wait. The daemon goes on trying.
	loginTimeout = 15 * time.Second
	maxRefusal   = 200
)

// tailscaled is the host's.
type tailscaled struct{ host.Host }

// Status asks over the socket, since starting the command at every pass would keep a small board busy.
func (d tailscaled) Status(ctx context.Context) (tailnet.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	const url = "http://local-tailscaled.sock/localapi/v0/status"
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return tailnet.Status{}, err
	}
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", d.Path(paths.TailscaleSocket))
	}
	answer, err := (&http.Transport{DisableKeepAlives: true, DialContext: dial}).RoundTrip(request)
	if err != nil {
		return tailnet.Status{}, err
	}
	defer answer.Body.Close()
	if answer.StatusCode != http.StatusOK {
		return tailnet.Status{}, fmt.Errorf("tailscaled answered with status %d", answer.StatusCode)
	}
	s, err := tailnet.ReadStatus(answer.Body)
	// A daemon whose stored login is refused at its start never says that it needs another.
	if s.BackendState == tailnet.NoState && loginRefused(s) {
		s.BackendState = tailnet.NeedsLogin
	}
	return s, err
}

// Key returns the auth key, or "" if there is none.
func (d tailscaled) Key() string { return d.Read(paths.TailscaleKey) }

// Login logs the machine in with the auth key. It returns the control server's message if that refuses.
func (d tailscaled) Login(ctx context.Context, hostname, controlURL string) (refusal string, err error) {
	ctx, cancel := context.WithTimeout(ctx, loginTimeout+statusTimeout)
	defer cancel()
	// With the tailnet's resolver in resolv.conf, pods would lose DNS whenever the daemon stops.
	// On a base with no iptables, the daemon writes firewall rules that k3s's own iptables cannot read.
	args := []string{
		"--socket=" + d.Path(paths.TailscaleSocket), "up", "--reset",
		"--accept-dns=false", "--netfilter-mode=off",
		"--auth-key=file:" + d.Path(paths.TailscaleKey), "--hostname=" + hostname, "--timeout=" + loginTimeout.String(),
	}
	if controlURL != "" {
		args = append(args, "--login-server="+controlURL)
	}
	_, err = d.Run(ctx, d.Path(paths.Tailscale), args...)
	if err == nil {
		return "", nil
	}
	text := err.Error()
	if key := d.Key(); key != "" {
		text = strings.ReplaceAll(text, key, "(the key)")
	}
	if _, words, refused := strings.Cut(text, "backend error: "); refused {
		return strings.ToValidUTF8(words[:min(len(words), maxRefusal)], ""), nil
	}
	return "", fmt.Errorf("log in to the tailnet: %s", text)
}

var refusedLogin = regexp.MustCompile(`register request: http 4|last login error was: .*(auth ?key|invalid key)`)

// loginRefused reports whether a control server has turned the daemon's own login down:
// by an HTTP status, for want of a key, or by asking for a browser.
func loginRefused(s tailnet.Status) bool {
	return s.AuthURL != "" || slices.ContainsFunc(s.Health, refusedLogin.MatchString)
}
