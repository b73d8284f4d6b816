//go:build linux

package uplink

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/network"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/tailnet"
	"github.com/prole-image/prole-image/units"
)

const (
	// tailnetTimeout is how long a start, a login or a new connection to the control server may take.
	tailnetTimeout = 45 * time.Second
	loginEvery     = time.Minute
	// expiryNotice is how long before its key expires a node warns.
	expiryNotice = 30 * 24 * time.Hour
)

// Tailnet is what the node knows about its own.
type Tailnet struct {
	uplink *Uplink
	host   host.Host
	config *manifest.Tailscale

	// addr is zero while the tailnet cannot carry the cluster.
	addr     netip.Addr
	peers    []netip.Addr
	warnings []error
	// wasUp tells a Tailscale that has been turned off by hand from one that was off at the boot.
	wasUp bool
	// troubledSince is zero while the node is up and in touch with the control server.
	troubledSince time.Time
	login         loginAttempt
}

type loginAttempt struct {
	at           time.Time
	key, refusal string
}

func (t *Tailnet) InUse() bool { return t.config != nil }

func (t *Tailnet) daemon() tailscaled { return tailscaled{t.host} }

// over puts the cluster on the tailnet's address if there is one. Otherwise
// the LAN's address serves for reporting, and CheckAddress keeps k3s off it.
func (t *Tailnet) over(lan network.Link) network.Link {
	if !t.addr.IsValid() {
		return lan
	}
	if link, ok := network.Tunnel(lan, tailnet.Interface, t.addr); ok && lan.Addr.IsValid() {
		return link
	}
	t.addr, t.warnings = netip.Addr{}, nil
	return lan
}

// Join lets the pass go on only with an address on the tailnet.
func (t *Tailnet) Join(ctx context.Context) error {
	if !t.InUse() {
		return nil
	}
	u, before := t.uplink, t.uplink.link
	if t.troubledSince.IsZero() || !u.lan.Addr.IsValid() {
		t.troubledSince = t.host.Monotonic()
	}
	s, err := t.reach(ctx)
	t.addr, t.peers, t.warnings = netip.Addr{}, nil, nil
	if err == nil {
		t.addr = s.Self.Address()
	}
	u.link = t.over(u.lan)
	if err == nil && !t.addr.IsValid() {
		err = t.unlessStarting(reason.TailscaleDown.Errorf("%s has no IPv4 address.", tailnet.Interface))
	}
	if err != nil || u.link.Index != before.Index {
		u.outages++
	}
	if err != nil {
		return err
	}
	if u.link.Addr != before.Addr {
		t.host.Log.Info("using "+u.link.Name, "address", t.addr)
	}
	t.peers, t.wasUp, t.login = s.Candidates(), true, loginAttempt{}
	if s.Self.Online {
		t.troubledSince = time.Time{}
	} else if t.host.Due(t.troubledSince, tailnetTimeout) {
		t.warnings = append(t.warnings, t.controlUnreachable())
	}
	if ends := s.Self.KeyExpiry; !ends.IsZero() && ends.Sub(t.host.Now()) < expiryNotice {
		day := ends.UTC().Format(time.DateOnly)
		t.warnings = append(t.warnings, reason.TailscaleExpiring.Errorf("It lasts until %s.", day))
	}
	return nil
}

// reach starts the daemon and logs it in, as far as either is needed.
func (t *Tailnet) reach(ctx context.Context) (tailnet.Status, error) {
	s, err := t.daemon().Status(ctx)
	switch {
	case err != nil:
		return s, cmp.Or(t.start(ctx),
			t.unlessStarting(reason.TailscaleDown.Errorf("%s does not answer.", units.Tailscaled)))
	case !t.uplink.lan.Addr.IsValid():
		return s, &reason.Blocked{Code: reason.NoNetwork}
	case s.BackendState == tailnet.NeedsLogin, s.BackendState == tailnet.Stopped && !t.wasUp:
		t.logIn(ctx)
		s, err = t.daemon().Status(ctx)
		if err != nil {
			return s, &reason.Blocked{Code: reason.TailscaleStarting}
		}
	}
	return s, t.check(s, t.uplink.state.Enrolled())
}

func (t *Tailnet) start(ctx context.Context) error {
	unit, err := t.host.Services.State(ctx, units.Tailscaled)
	if err != nil || !unit.Stopped() {
		return err
	}
	if err := os.MkdirAll(t.host.Path(paths.TailscaleState), 0o700); err != nil {
		return err
	}
	t.host.Log.Info("starting " + units.Tailscaled)
	return t.host.Services.Launch(ctx, units.Tailscaled)
}

// logIn tries the auth key now and then, and a new one at once.
func (t *Tailnet) logIn(ctx context.Context) {
	key := t.daemon().Key()
	if key == t.login.key && !t.host.Due(t.login.at, loginEvery) {
		return
	}
	refusal, err := t.daemon().Login(ctx, t.uplink.machine.Name(), t.config.ControlURL)
	if err != nil {
		t.host.Log.Warn("not on the tailnet yet", "error", err)
	}
	t.login = loginAttempt{t.host.Monotonic(), key, text.Printable(refusal)}
}

// check returns why the tailnet cannot carry the cluster, if it cannot.
func (t *Tailnet) check(s tailnet.Status, enrolled bool) error {
	switch s.BackendState {
	case tailnet.Running, tailnet.Starting:
		// A member needs only its address. Any other machine must know who else is
		// there, or it would take their silence as leave to start a cluster.
		if enrolled || s.BackendState == tailnet.Running && s.Self.Online {
			return nil
		}
	case tailnet.Stopped:
		return reason.TailscaleDown.Errorf("`tailscale up` turns it on.")
	case tailnet.NeedsMachineAuth:
		return &reason.Blocked{Code: reason.TailscaleApproval}
	case tailnet.NeedsLogin:
		refused := t.login.refusal != "" || loginRefused(s)
		switch ends := s.Self.KeyExpiry; {
		// A new login forgets the date, and then only the refusal of a known machine is left to go by.
		case s.Self.Expired, !ends.IsZero() && ends.Before(t.host.Now()), refused && s.HaveNodeKey:
			return &reason.Blocked{Code: reason.TailscaleExpired}
		case t.login.key == "":
			return reason.TailscaleKeyRefused.Errorf("%s is missing or empty.", paths.TailscaleKey)
		case t.login.refusal != "":
			return reason.TailscaleKeyRefused.Errorf("It says %q.", t.login.refusal)
		case refused:
			return &reason.Blocked{Code: reason.TailscaleKeyRefused}
		}
	}
	return t.unlessStarting(t.controlUnreachable())
}

// unlessStarting returns fault once the trouble has lasted longer than a start does.
func (t *Tailnet) unlessStarting(fault error) error {
	if t.host.Due(t.troubledSince, tailnetTimeout) {
		return fault
	}
	return &reason.Blocked{Code: reason.TailscaleStarting}
}

func (t *Tailnet) controlUnreachable() error {
	return reason.TailscaleUnreachable.Errorf("It is %s.", cmp.Or(t.config.ControlURL, "Tailscale's own"))
}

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
