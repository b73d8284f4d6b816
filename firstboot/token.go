//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// tokenPatience is how long a healthy server leaves it to the operator to say when it takes a new token, which restarts k3s.
const tokenPatience = 20 * time.Minute

func (n *node) password() string { return n.k3s.Tokens().Password() }

// rotateToken seals the cluster with a new server token. Unless k3s says that it has, both tokens are kept until one has worked.
func (n *node) rotateToken(ctx context.Context) error {
	if n.health.desk == nil {
		return &reason.Blocked{Code: reason.ServerStarting}
	}
	r, err := n.k3s.Tokens().BeginRotation()
	if err != nil {
		return err
	}
	if err := n.k3s.Tokens().Reseal(ctx, r.New); err != nil {
		return cmp.Or(n.tryToken(ctx, r.Old), err)
	}
	if err := n.replaceToken(ctx, r.New); err != nil {
		return err
	}
	return n.endRotation(n.member.Trust.Rotations + 1)
}

func (n *node) replaceToken(ctx context.Context, password string) error {
	if err := n.stopServer(ctx); err != nil {
		return err
	}
	return n.k3s.Tokens().Replace(password)
}

func (n *node) tryToken(ctx context.Context, password string) error {
	if err := n.stopServer(ctx); err != nil {
		return err
	}
	return n.k3s.Tokens().Try(password, n.Now())
}

// resumeRotation puts k3s's files in order after a rotation that was cut short.
func (n *node) resumeRotation(ctx context.Context) error {
	r, open := n.k3s.Tokens().Rotation()
	if !open {
		return nil
	}
	return n.once("resume the rotation to "+r.New, func() error { return n.tryToken(ctx, n.password()) })
}

// tryOtherToken is for a k3s that does not come up.
func (n *node) tryOtherToken(ctx context.Context) (tried bool, _ error) {
	r, open := n.k3s.Tokens().Rotation()
	if !open {
		return false, nil
	}
	n.Log.Warn("trying the other token of a rotation that was cut short")
	if n.password() == r.Old {
		return true, n.tryToken(ctx, r.New)
	}
	return true, n.tryToken(ctx, r.Old)
}

// settleRotation is for a k3s that has come up, and so has the right token.
func (n *node) settleRotation(ctx context.Context) error {
	r, open := n.k3s.Tokens().Rotation()
	if !open || n.password() != r.New {
		return n.k3s.Tokens().EndRotation()
	}
	// k3s may have stopped before it stored its password file under the new seal.
	if err := n.k3s.Tokens().Reseal(ctx, r.New); err != nil {
		return err
	}
	return n.endRotation(n.member.Trust.Rotations + 1)
}

// endRotation numbers the token in use. The other servers take one whose number is higher than theirs.
func (n *node) endRotation(number int) error {
	if err := n.amend(func(m *state.Member) { m.Trust.Rotations = number }); err != nil {
		return err
	}
	return n.k3s.Tokens().EndRotation()
}

// takeToken takes a newer server token from another server's answer to a check-in.
func (n *node) takeToken(ctx context.Context, s protocol.CheckInResponse) error {
	t, c := s.Trust, &n.contact
	if !n.isServer() || t.Token == "" || t.Rotations <= n.member.Trust.Rotations {
		return nil
	}
	if t.Token != n.password() {
		if c.tokenHeard.IsZero() {
			c.tokenHeard = n.Now()
		}
		sound := n.progress.state == protocol.StateJoined
		if sound && !c.tokenOrdered && !n.due(c.tokenHeard, tokenPatience) {
			return nil
		}
		n.health.tokenRefused = n.mayTakeToken(ctx)
		if n.health.tokenRefused != nil && c.tokenOrdered {
			return n.health.tokenRefused
		} else if n.health.tokenRefused != nil {
			return nil //nolint:nilerr // it is a warning
		}
		// k3s checks its token with the server that it is to join, or else with its own etcd, which may be behind.
		if !sound {
			if err := n.amend(func(m *state.Member) { m.URL = s.URL }); err != nil {
				return err
			}
		}
		n.Log.Warn("taking the new server token")
		if err := n.replaceToken(ctx, t.Token); err != nil {
			return err
		}
	}
	c.tokenHeard = time.Time{}
	return n.endRotation(t.Rotations)
}

// mayTakeToken reports why k3s may not be restarted for a new token.
func (n *node) mayTakeToken(ctx context.Context) error {
	switch {
	// The server that told of the token has a quorum, so one whose etcd serves no read is no part of it.
	case n.health.desk == nil && n.k3s.Etcd().CheckOwn(ctx) != nil:
		return nil //nolint:nilerr // the stop of a dead k3s needs no lock
	case !n.health.watched:
		return errors.New("this server is blocked before the step that would start k3s again")
	case n.contact.tokenOrdered: // the operator has the lock
		return nil
	}
	return n.lockStop(ctx, "a new token")
}
