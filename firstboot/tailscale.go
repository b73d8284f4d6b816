//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"net/netip"
	"os"
	"time"

	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/node/network"
	"github.com/prole-image/prole-image/internal/node/tailscaled"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/tailnet"
	"github.com/prole-image/prole-image/units"
)

const (
	// tailnetPatience is how long a start, a login or a new connection to the control server may take.
	tailnetPatience = 45 * time.Second
	loginEvery      = time.Minute
	// expiryNotice is how long before its key expires a node warns.
	expiryNotice = 30 * 24 * time.Hour
)

// tailnetState is what the node knows about its tailnet.
type tailnetState struct {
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

// loginAttempt is the latest use of the auth key.
type loginAttempt struct {
	at           time.Time
	key, refusal string
}

func (n *node) usesTailnet() bool { return n.manifest.Tailscale != nil }

func (n *node) tailscaled() tailscaled.Daemon { return tailscaled.Daemon{Root: n.Root, Run: n.Run} }

// carry puts the cluster on the tailnet's address if there is one. Otherwise
// the LAN's address serves for reporting, and checkAddress keeps k3s off it.
func (n *node) carry() {
	n.link = n.lan
	if t := &n.tailnet; t.addr.IsValid() {
		if link, ok := network.Tunnel(n.lan, tailnet.Interface, t.addr); ok && n.online() {
			n.link = link
		} else {
			t.addr, t.warnings = netip.Addr{}, nil
		}
	}
}

// joinTailnet lets the pass go on only with an address on the tailnet.
func (n *node) joinTailnet(ctx context.Context) error {
	if !n.usesTailnet() {
		return nil
	}
	t, before := &n.tailnet, n.link
	if t.troubledSince.IsZero() || !n.lan.Addr.IsValid() {
		t.troubledSince = n.Now()
	}
	s, err := n.reachTailnet(ctx)
	if t.addr, t.peers, t.warnings = (netip.Addr{}), nil, nil; err == nil {
		t.addr = s.Self.Address()
	}
	if n.carry(); err == nil && !t.addr.IsValid() {
		err = n.tailnetWait(reason.TailscaleDown.Errorf("%s has no IPv4 address.", tailnet.Interface))
	}
	if err != nil || n.link.Index != before.Index {
		n.election.Deaf()
	}
	if err != nil {
		n.health.disconnect() // or it would go on enrolling others
		return err
	}
	if n.link.Addr != before.Addr {
		n.Log.Info("using "+n.link.Name, "address", t.addr)
	}
	t.peers, t.wasUp, t.login = s.Candidates(), true, loginAttempt{}
	if s.Self.Online {
		t.troubledSince = time.Time{}
	} else if n.due(t.troubledSince, tailnetPatience) {
		t.warnings = append(t.warnings, n.controlUnreachable())
	}
	if ends := s.Self.KeyExpiry; !ends.IsZero() && ends.Sub(n.Now()) < expiryNotice {
		t.warnings = append(t.warnings, reason.TailscaleExpiring.Errorf("It lasts until %s.", ends.UTC().Format(time.DateOnly)))
	}
	return nil
}

// reachTailnet starts the daemon and logs it in, as far as either is needed.
func (n *node) reachTailnet(ctx context.Context) (tailnet.Status, error) {
	s, err := n.tailscaled().Status(ctx)
	switch {
	case err != nil:
		if err := n.startTailscaled(ctx); err != nil {
			return s, err
		}
		return s, n.tailnetWait(reason.TailscaleDown.Errorf("%s does not answer.", units.Tailscaled))
	case !n.lan.Addr.IsValid():
		return s, &reason.Blocked{Code: reason.NoNetwork}
	case s.BackendState == tailnet.NeedsLogin, s.BackendState == tailnet.Stopped && !n.tailnet.wasUp:
		n.logIn(ctx)
		if s, err = n.tailscaled().Status(ctx); err != nil {
			return s, &reason.Blocked{Code: reason.TailscaleStarting}
		}
	}
	return s, n.judgeTailnet(s)
}

func (n *node) startTailscaled(ctx context.Context) error {
	state, err := n.Services.State(ctx, units.Tailscaled)
	if err != nil || !state.Stopped() {
		return err
	}
	if err := os.MkdirAll(n.path(paths.TailscaleState), 0o700); err != nil {
		return err
	}
	n.Log.Info("starting " + units.Tailscaled)
	return n.Services.Launch(ctx, units.Tailscaled)
}

// logIn tries the auth key now and then, and a new one at once.
func (n *node) logIn(ctx context.Context) {
	last, key := &n.tailnet.login, n.tailscaled().Key()
	if key == last.key && !n.due(last.at, loginEvery) {
		return
	}
	refusal, err := n.tailscaled().Login(ctx, n.name, n.manifest.Tailscale.ControlURL)
	if err != nil {
		n.Log.Warn("not on the tailnet yet", "error", err)
	}
	*last = loginAttempt{n.Now(), key, text.Printable(refusal)}
}

// judgeTailnet returns why the tailnet cannot carry the cluster, if it cannot.
func (n *node) judgeTailnet(s tailnet.Status) error {
	t := &n.tailnet
	switch s.BackendState {
	case tailnet.Running, tailnet.Starting:
		// A member needs only its address. Any other machine must know who else is
		// there, or it would take their silence as leave to found a cluster.
		if n.member != nil || s.BackendState == tailnet.Running && s.Self.Online {
			return nil
		}
	case tailnet.Stopped:
		return reason.TailscaleDown.Errorf("`tailscale up` turns it on.")
	case tailnet.NeedsMachineAuth:
		return &reason.Blocked{Code: reason.TailscaleApproval}
	case tailnet.NeedsLogin:
		refused := t.login.refusal != "" || tailscaled.Refused(s)
		switch ends := s.Self.KeyExpiry; {
		// A new login forgets the date, and then only the refusal of a known machine is left to go by.
		case s.Self.Expired, !ends.IsZero() && ends.Before(n.Now()), refused && s.HaveNodeKey:
			return &reason.Blocked{Code: reason.TailscaleExpired}
		case t.login.key == "":
			return reason.TailscaleKeyRefused.Errorf("%s is missing or empty.", paths.TailscaleKey)
		case t.login.refusal != "":
			return reason.TailscaleKeyRefused.Errorf("It says %q.", t.login.refusal)
		case refused:
			return &reason.Blocked{Code: reason.TailscaleKeyRefused}
		}
	}
	return n.tailnetWait(n.controlUnreachable())
}

// tailnetWait returns fault once the trouble has lasted longer than a start does.
func (n *node) tailnetWait(fault error) error {
	if n.due(n.tailnet.troubledSince, tailnetPatience) {
		return fault
	}
	return &reason.Blocked{Code: reason.TailscaleStarting}
}

func (n *node) controlUnreachable() error {
	return reason.TailscaleUnreachable.Errorf("It is %s.", cmp.Or(n.manifest.Tailscale.ControlURL, "Tailscale's own"))
}
