//go:build linux

package service

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// tokenTimeout is how long a healthy server leaves it to the operator to say when it restarts k3s for a new token.
const tokenTimeout = 20 * time.Minute

type Token struct {
	*K3s
	// heard is when this server first heard of a newer token, and refused why it could not take that.
	heard   time.Time
	refused error
}

// Rotate seals the cluster with a new token. Unless k3s says that it has, both tokens are kept until one has worked.
func (t *Token) Rotate(ctx context.Context) error {
	errBehind := errors.New("this server does not run with the newest token yet; run this again once it has joined")
	if t.API.Admit() == nil {
		return errBehind
	}
	// A server that has just been removed must not be among the slots that this one remembers.
	if err := t.API.serve(ctx); err != nil {
		return err
	}
	// Two tokens would get one number, and the servers that have the first would never take the second.
	if t.Files.Etcd().Exists() {
		if other, err := t.Files.Etcd().SealedWithOther(ctx, t.Files.Tokens().Password()); other || err != nil {
			return cmp.Or(err, errBehind)
		}
	}
	r, err := t.Files.Tokens().BeginRotation(k3s.NewTokens().Token)
	if err != nil {
		return err
	}
	if err := t.Files.Tokens().Reseal(ctx, r.New); err != nil {
		return cmp.Or(t.try(ctx, r.Old), err)
	}
	if err := t.replace(ctx, r.New); err != nil {
		return err
	}
	return t.endRotation(t.State.Trust().Rotations + 1)
}

func (t *Token) replace(ctx context.Context, password string) error {
	if err := t.Unit.stopServer(ctx); err != nil {
		return err
	}
	return t.Files.Tokens().Replace(password)
}

func (t *Token) try(ctx context.Context, password string) error {
	if err := t.Unit.stopServer(ctx); err != nil {
		return err
	}
	return t.Files.Tokens().Try(password, t.Host.Now())
}

// Resume puts k3s's files in order after a rotation that was cut short.
func (t *Token) Resume(ctx context.Context) error {
	r, open := t.Files.Tokens().Rotation()
	if !open {
		return nil
	}
	return t.Loop.Once("resume the rotation to "+r.New, func() error { return t.try(ctx, t.Files.Tokens().Password()) })
}

// tryOther is for a k3s that does not come up.
func (t *Token) tryOther(ctx context.Context, r k3s.Rotation) error {
	t.Host.Log.Warn("trying the other token of a rotation that was cut short")
	if t.Files.Tokens().Password() == r.Old {
		return t.try(ctx, r.New)
	}
	return t.try(ctx, r.Old)
}

// settle is for a k3s that has come up, and so has the right token.
func (t *Token) settle(ctx context.Context) error {
	tokens := t.Files.Tokens()
	r, open := tokens.Rotation()
	if !open || tokens.Password() != r.New {
		return tokens.EndRotation()
	}
	// k3s may have stopped before it stored its password file under the new seal.
	if err := tokens.Reseal(ctx, r.New); err != nil {
		return err
	}
	return t.endRotation(t.State.Trust().Rotations + 1)
}

// endRotation numbers the token in use. The other servers take one whose number is higher than theirs.
func (t *Token) endRotation(number int) error {
	if err := t.State.Amend(func(m *state.Member) { m.Trust.Rotations = number }); err != nil {
		return err
	}
	return t.Files.Tokens().EndRotation()
}

// Take takes a newer token from another server's answer. byOperator says that one has asked, and has the lock.
func (t *Token) Take(ctx context.Context, answer protocol.CheckInResponse, byOperator bool) error {
	theirs := answer.Trust
	if !t.State.IsServer() || theirs.Token == "" || theirs.Rotations <= t.State.Trust().Rotations {
		return nil
	}
	if theirs.Token != t.Files.Tokens().Password() {
		t.heard = cmp.Or(t.heard, t.Host.Monotonic())
		healthy := t.Loop.Joined()
		if healthy && !byOperator && !t.Host.Due(t.heard, tokenTimeout) {
			return nil
		}
		t.refused = t.mayRestart(ctx, byOperator)
		if t.refused != nil && byOperator {
			return t.refused
		} else if t.refused != nil {
			return nil //nolint:nilerr // it is a warning
		}
		// k3s checks its token with the server that it is to join, or else with its own etcd, which may be behind.
		if err := t.State.Amend(func(m *state.Member) {
			m.ForgetServerKeys()
			if !healthy {
				m.URL = answer.URL
			}
		}); err != nil {
			return err
		}
		t.Host.Log.Warn("taking the new server token")
		if err := t.replace(ctx, theirs.Token); err != nil {
			return err
		}
	}
	t.heard, t.refused = time.Time{}, nil
	return t.endRotation(theirs.Rotations)
}

// AskFor is for a server whose k3s exits while none serves. If a power cut has ended a rotation, those that have the
// new token are too few for a quorum, and the others cannot start without it. Only a start can tell if it is right.
func (t *Token) AskFor(ctx context.Context, other protocol.Peer) error {
	tokens := t.Files.Tokens()
	if _, open := tokens.Rotation(); open || !reason.Is(t.Loop.Outcome().Err, reason.K3sFailed) {
		return nil
	}
	theirs, err := protocol.GetToken.Call(ctx, t.State.Credential(), other, protocol.None{})
	if err != nil || theirs.Rotations <= t.State.Trust().Rotations || theirs.Token == tokens.Password() {
		return err
	}
	t.Host.Log.Warn("trying the newer server token of " + other.Holder.Name)
	if err := t.State.Amend((*state.Member).ForgetServerKeys); err != nil {
		return err
	}
	t.Loop.Publish()
	if _, err := tokens.BeginRotation(theirs.Token); err != nil {
		return err
	}
	return t.try(ctx, theirs.Token)
}

func (t *Token) mayRestart(ctx context.Context, byOperator bool) error {
	switch {
	// The server that told of the token has a quorum, so one whose etcd serves no read is no part of it.
	case t.API.Admit() == nil && t.Files.Etcd().CheckOwn(ctx) != nil:
		return nil //nolint:nilerr // the stop of a dead k3s needs no lock
	case !t.API.watched:
		return errors.New("this server is blocked before the step that would start k3s again")
	case byOperator:
		return nil
	}
	return t.Lock.Take(ctx, "a new token")
}
