//go:build linux

package service

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// OwnTrial is how long a change that the node makes by itself is on trial. The lock outlasts it, and its undoing.
const OwnTrial = 15 * time.Minute

// Lock is this server's side of the cluster's one lock on planned stops.
type Lock struct {
	*K3s
	// released is true once the lock is known not to be left over from this server's last stop.
	released bool
}

// Take must pass before the node stops a working k3s of its own accord. No answer means no.
func (l *Lock) Take(ctx context.Context, why string) error {
	if l.Machine.Role() != config.RoleServer || !l.State.UsesEtcd() && !l.Files.Etcd().Exists() {
		return nil
	}
	lasts := OwnTrial + 5*time.Minute + l.State.Manifest.Drain.Timeout
	answer, err := l.ask(ctx, protocol.Stop{Server: l.State.NodeName(), Why: why, For: lasts})
	if err != nil {
		return fmt.Errorf("no server says whether etcd can do without this one: %w", err)
	}
	// After a refusal the lock may be an operator's, for a stop of this server that is still to come.
	if answer.Granted {
		l.released = false
	}
	return answer.Err()
}

func (l *Lock) ask(ctx context.Context, stop protocol.Stop) (protocol.StopAnswer, error) {
	self := l.State.Credential()
	if own := l.API.Admit(); own != nil {
		return own.LockStop(ctx, self.Holder, stop)
	}
	server, err := l.Uplink.Peers().FindServer(ctx)
	if err != nil {
		return protocol.StopAnswer{}, err
	}
	return protocol.LockStop.Call(ctx, self, server, stop)
}

// needed reports whether a failing server may still vote for a cluster that works: with only its kubelet
// silent, or only its API server hung.
func (l *Lock) needed(ctx context.Context) bool {
	if l.API.Admit() != nil {
		return true
	}
	if !l.State.UsesEtcd() || l.Files.Etcd().CheckOwn(ctx) != nil {
		return false
	}
	_, err := l.Uplink.Peers().FindServer(ctx)
	return err == nil
}

// Keep is called in place of Release during work that an operator may have taken the lock for, and then have left.
func (l *Lock) Keep() { l.released = false }

// Release ends this server's lock once it is back, whoever took it: that operator may have gone.
func (l *Lock) Release(ctx context.Context, onTrial bool) {
	own, self := l.API.Admit(), l.State.Credential().Holder
	if !l.released && own != nil && l.Loop.Settled() && !onTrial && !l.Loop.Rebooting() {
		l.released = own.UnlockStop(ctx, self, protocol.Stop{Server: self.Name}) == nil // or the next pass tries again
	}
}

// MayStopByHand is Take for a command on the machine. A machine that is no member passes no lock, and goes by the rule.
func MayStopByHand(ctx context.Context, etcd k3s.Etcd, lock *Lock, why string) error {
	if !etcd.Exists() || etcd.CheckOwn(ctx) != nil {
		return nil //nolint:nilerr // the stop of a dead k3s needs no lock
	}
	voters, err := etcd.Voters(ctx)
	switch {
	case err != nil, len(voters) == 1:
	case lock == nil || !lock.State.Enrolled():
		err = admit.MayStopOne(ctx, etcd, voters)
	default:
		err = lock.Take(ctx, why)
	}
	return hint.With(err, "%s; or run `systemctl stop k3s` first, though the API may be down until this server is back",
		cmp.Or(hint.Next(err), "try again"))
}
