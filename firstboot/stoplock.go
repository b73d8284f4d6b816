//go:build linux

package firstboot

import (
	"context"
	"fmt"
	"time"

	"github.com/prole-image/prole-image/internal/config"
	"github.com/prole-image/prole-image/internal/firstboot/admit"
	"github.com/prole-image/prole-image/internal/protocol"
)

// ownStopFor covers a change that the node tries by itself, and the undoing of it.
const ownStopFor = unattendedPatience + 5*time.Minute

func (n *node) serveStopLock(s *protocol.Server) {
	protocol.LockStop.Handle(s, with(n.viewDesk,
		func(ctx context.Context, desk *admit.Desk, by caller, stop protocol.Stop) (protocol.StopAnswer, error) {
			return desk.LockStop(ctx, by, stop)
		}))
	protocol.UnlockStop.Handle(s, with(n.viewDesk,
		func(ctx context.Context, desk *admit.Desk, by caller, stop protocol.Stop) (none, error) {
			return none{}, desk.UnlockStop(ctx, by, stop)
		}))
}

// lockStop must pass before the node stops a working k3s of its own accord. No answer means no.
func (n *node) lockStop(ctx context.Context, why string) error {
	if n.role() != config.RoleServer || !n.usesEtcd() && !n.k3s.HasEtcd() {
		return nil
	}
	n.health.unlocked = false
	answer, err := n.askToStop(ctx, protocol.Stop{Server: n.name, Why: why, For: ownStopFor + n.manifest.Drain.Timeout})
	if err != nil {
		return fmt.Errorf("no server says whether etcd can do without this one: %w", err)
	}
	return answer.Err()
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
