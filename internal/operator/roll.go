package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Rolling says how a command goes from machine to machine.
type Rolling struct {
	// Timeout is how long each may take to be healthy again.
	Timeout time.Duration
	// Force stops a server whatever becomes of etcd's quorum.
	Force bool
	// MaxUnavailable is the most agents in a batch of `apply`. Zero leaves that to the size of the cluster.
	MaxUnavailable int
	// Tell may be called from several goroutines at once.
	Tell func(string)
}

// A task is what a command does to one machine.
type task struct {
	peer protocol.Peer
	// why names the work in the lock, and down is how long k3s may be stopped for it. It is zero if k3s runs on.
	why  string
	down time.Duration
	// begin makes the request, and await waits for its outcome.
	begin, await func(context.Context) error
}

// roll does one machine after another, and stops at the first that fails. Each task is planned just before it runs.
func (o *Operator) roll(ctx context.Context, how Rolling, names []string, plan func(i int) (task, error)) error {
	return o.rollBatches(ctx, how, names, func(i int) ([]task, error) {
		t, err := plan(i)
		return []task{t}, err
	})
}

// rollBatches is roll with a plan for one or more machines, from the ith on, that go together.
// A batch in which one fails is still seen to its end, since the others have begun.
func (o *Operator) rollBatches(ctx context.Context, how Rolling, names []string, plan func(i int) ([]task, error),
) error {
	for done := 0; done < len(names); {
		batch, err := plan(done)
		outcomes := []error{err}
		if err == nil {
			outcomes = each(batch, func(t task) error { return o.do(ctx, how, t) })
		}
		var failed []string
		for i, outcome := range outcomes {
			if outcome != nil {
				failed, err = append(failed, names[done+i]), cmp.Or(err, outcome)
			}
		}
		if done += len(outcomes) - len(failed); err != nil {
			return fmt.Errorf("stopped at %s, after %d of %d: %w", strings.Join(failed, ", "), done, len(names), err)
		}
	}
	return nil
}

// do runs a task under the lock. That is kept if the outcome is not known, since the server may yet go down.
func (o *Operator) do(ctx context.Context, how Rolling, t task) (err error) {
	var locked bool
	if t.down > 0 {
		stop := protocol.Stop{Why: t.why, For: t.down, Force: how.Force}
		locked, err = awaitLock(ctx, how, func() (bool, error) { return o.lockStop(ctx, t.peer, stop) })
		if err != nil {
			return err
		}
	}
	err = t.begin(ctx)
	refused := protocol.Refused(err)
	if err == nil {
		err = t.await(ctx)
	}
	if locked && (err == nil || refused) {
		o.unlockStop(ctx, t.peer)
	}
	return err
}

// awaitLock outwaits a stop that another server makes by itself, as one may when it has just been changed.
func awaitLock(ctx context.Context, how Rolling, lock func() (bool, error)) (locked bool, err error) {
	var once sync.Once
	_ = until(ctx, how.Timeout, func(context.Context) error {
		locked, err = lock()
		if !errors.As(err, new(protocol.PassingRefusal)) {
			return nil
		}
		once.Do(func() { how.Tell("Waiting for a server that restarts by itself") })
		return err
	})
	return locked, err
}

// unlockTimeout bounds the return of a lock. If no server hears it, the one that was stopped returns it, or it expires.
const unlockTimeout = 30 * time.Second

// MayUpgrade asks the rule about each server that an upgrade would restart. Its controller knows nothing of the lock.
func (o *Operator) MayUpgrade(ctx context.Context, clusterID, version string) error {
	c, err := o.lookFor(ctx, clusterID, isServer)
	for _, p := range c.serving() {
		if err == nil && c.member(p.Holder.Name).K3sVersion != version {
			_, err = o.decideStop(ctx, c, nil, p, protocol.Stop{DryRun: true})
		}
	}
	return err
}

// lockStop must pass before a machine's k3s is stopped. It reports whether that took the lock.
func (o *Operator) lockStop(ctx context.Context, p protocol.Peer, stop protocol.Stop) (locked bool, _ error) {
	if p.Hello.ClusterID == "" || p.Holder.Kind == trust.KindNode && !p.Holder.IsServer() {
		return false, nil
	}
	c, err := o.lookFor(ctx, p.Hello.ClusterID, isServer)
	return o.decideStop(ctx, c, err, p, stop)
}

// decideStop goes by a look at the cluster, which may have failed with err.
func (o *Operator) decideStop(ctx context.Context, c cluster, err error, p protocol.Peer, stop protocol.Stop,
) (locked bool, _ error) {
	stop.Server = p.Hello.Name
	// A machine that has not read its data disk shows its image's credential, though its k3s may still run.
	if !p.Holder.IsServer() && c.member(stop.Server).Role != config.RoleServer {
		return false, ctx.Err()
	}
	var answer protocol.StopAnswer
	if err == nil {
		answer, locked, err = o.askToStop(ctx, c, stop)
	}
	switch {
	case err == nil:
		err = answer.Err()
	case stop.Force || o.holdsNoQuorum(ctx, c, p):
		return false, ctx.Err()
	default:
		err = hint.With(fmt.Errorf("no server says whether etcd can do without %s: %w", stop.Server, err),
			"see why with `prole-image status`")
	}
	return locked, hint.With(err, "%s; or add --force, though the API may be down until %s is back",
		hint.Next(err), stop.Server)
}

// askToStop takes the first decision that a server gives. Where none of them has the lock's call, it decides itself.
func (o *Operator) askToStop(ctx context.Context, c cluster, stop protocol.Stop,
) (answer protocol.StopAnswer, locked bool, failed error) {
	for _, server := range c.serving() {
		answer, err := protocol.LockStop.Call(ctx, o.Credential, server, stop)
		if err == nil {
			return answer, answer.Granted, nil
		}
		if !errors.Is(err, protocol.ErrUnknownCall) {
			failed = cmp.Or(failed, err)
		}
	}
	if failed != nil || stop.Force {
		return protocol.StopAnswer{Granted: failed == nil}, false, failed
	}
	return protocol.NewStopAnswer(election.MayStop(o.voters(ctx, c), stop.Server)), false, nil
}

// voters is for servers of the first release. One may say that it serves after its k3s has died, so each must show it.
func (o *Operator) voters(ctx context.Context, c cluster) (voters []election.Voter) {
	for _, m := range c.members {
		if m.Role != config.RoleServer {
			continue
		}
		err := c.healthy(m.Name)
		if err == nil {
			_, err = protocol.ListMembers.Call(ctx, o.Credential, *c.machine(m.Name), protocol.None{})
		}
		voters = append(voters, election.Voter{Name: m.Name, Up: err == nil})
	}
	return voters
}

// holdsNoQuorum reports whether a server is the only one, or has no k3s running. A reboot may be just what it needs.
func (o *Operator) holdsNoQuorum(ctx context.Context, c cluster, p protocol.Peer) bool {
	others := slices.ContainsFunc(c.peers, func(other protocol.Peer) bool {
		return other.Holder.IsServer() && other.Holder.ClusterID == p.Hello.ClusterID && other.Holder != p.Holder
	})
	if o.Project.Config.Servers == 1 && !others {
		return true
	}
	return blockedBy(o.statusOf(ctx, p), reason.K3sStopped)
}

func (o *Operator) unlockStop(ctx context.Context, p protocol.Peer) {
	_ = until(ctx, unlockTimeout, func(ctx context.Context) error {
		c, _ := o.lookFor(ctx, p.Hello.ClusterID, noMember) // a server may take this though it lists no members
		return c.onAnyServer(func(server protocol.Peer) error {
			_, err := protocol.UnlockStop.Call(ctx, o.Credential, server, protocol.Stop{Server: p.Hello.Name})
			return err
		})
	})
}
