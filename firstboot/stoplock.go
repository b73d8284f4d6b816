//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// ownStopFor covers a change that the node tries by itself, and the undoing of it.
const ownStopFor = unattendedPatience + 5*time.Minute

func (n *node) serveStopLock(s *protocol.Server) {
	protocol.LockStop.Handle(s, with(n.viewDesk,
		func(ctx context.Context, desk *admit.Server, by caller, stop protocol.Stop) (protocol.StopAnswer, error) {
			return desk.LockStop(ctx, by, stop)
		}))
	protocol.UnlockStop.Handle(s, with(n.viewDesk,
		func(ctx context.Context, desk *admit.Server, by caller, stop protocol.Stop) (none, error) {
			return none{}, desk.UnlockStop(ctx, by, stop)
		}))
}

// lockStop must pass before the node stops a working k3s of its own accord. No answer means no.
func (n *node) lockStop(ctx context.Context, why string) error {
	if n.role() != config.RoleServer || !n.usesEtcd() && !n.k3s.Etcd().Exists() {
		return nil
	}
	answer, err := n.askToStop(ctx, protocol.Stop{Server: n.name, Why: why, For: ownStopFor + n.manifest.Drain.Timeout})
	if err != nil {
		return fmt.Errorf("no server says whether etcd can do without this one: %w", err)
	}
	// After a refusal the lock may be an operator's, for a stop of this server that is still to come.
	if answer.Granted {
		n.health.unlocked = false
	}
	return answer.Err()
}

// lockStopByHand is lockStop for a command on the machine. One that is no member yet has only the rule to go by.
func (n *node) lockStopByHand(ctx context.Context, why string) error {
	if !n.k3s.Etcd().Exists() || n.k3s.Etcd().CheckOwn(ctx) != nil {
		return nil //nolint:nilerr // the stop of a dead k3s needs no lock
	}
	voters, err := n.k3s.Etcd().Voters(ctx)
	switch {
	case err != nil, len(voters) == 1:
	case n.member == nil:
		err = admit.MayStopOne(ctx, n.k3s.Etcd(), voters)
	default:
		err = n.lockStop(ctx, why)
	}
	return hint.With(err, "%s; or run `systemctl stop k3s` first, though the API may be down until this server is back",
		cmp.Or(hint.Next(err), "try again"))
}

func (n *node) askToStop(ctx context.Context, stop protocol.Stop) (protocol.StopAnswer, error) {
	if desk := n.health.desk; desk != nil {
		return desk.LockStop(ctx, n.cred.Holder, stop)
	}
	server, err := n.findServer(ctx)
	if err != nil {
		return protocol.StopAnswer{}, err
	}
	return protocol.LockStop.Call(ctx, n.credential(), server, stop)
}

// unlockStop ends this server's lock once it is back, whoever took it: that operator may have gone.
func (n *node) unlockStop(ctx context.Context) error {
	h := &n.health
	if h.unlocked || h.desk == nil || !n.settled() || n.trialStatus() != nil || n.rebootOrdered.Load() {
		return nil
	}
	// The node is healthy without it, and the next pass tries again.
	h.unlocked = h.desk.UnlockStop(ctx, n.cred.Holder, protocol.Stop{Server: n.name}) == nil
	return nil
}

// settled reports whether the node has been joined for so long that its k3s is not one that is only now stopping.
func (n *node) settled() bool {
	return n.progress.state == protocol.StateJoined && n.due(n.progress.since, soundAfter)
}
