package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// undoMargin is how long after its deadline a node may take to be back with the old settings.
const undoMargin = 5 * time.Minute

// KeepsQuorum fails if the run would be refused a server's restart, as things are now.
func (a *Applying) KeepsQuorum(ctx context.Context, how Rolling) error {
	for _, t := range a.Nodes {
		if !t.stops() {
			continue
		}
		if _, err := a.op.lockStop(ctx, t.peer, protocol.Stop{DryRun: true, Force: how.Force}); err != nil {
			return fmt.Errorf("nothing was changed: %w", err)
		}
	}
	return nil
}

func (t Target) stops() bool { return !t.Preview.Empty() && t.Preview.MayStopK3s() }

// Run changes one node after another, and stops at the first that fails.
func (a *Applying) Run(ctx context.Context, how Rolling) (err error) {
	a.lock.For = how.Timeout + undoMargin
	if err := a.onServer(ctx, how.Timeout, protocol.ClaimApply); err != nil {
		next := "see how the servers are with `prole-image status`"
		if protocol.Refused(err) {
			next = "agree with the other operator"
		}
		return hint.With(fmt.Errorf("nothing was changed: %w", err), "%s, and run this again", next)
	}
	defer func() {
		if err != nil {
			// If no server hears this, the apply lock runs out by itself.
			_ = a.onServer(context.WithoutCancel(ctx), 15*time.Second, protocol.EndApply)
		}
	}()
	a.op.Lock.Revision = a.lock.Number
	if err := a.op.Lock.Save(); err != nil {
		return err
	}
	var names []string
	for _, t := range a.Nodes {
		names = append(names, t.Name)
	}
	if err := a.op.roll(ctx, how, names, func(i int) (task, error) {
		return a.change(a.Nodes[i], how), a.onServer(ctx, how.Timeout, protocol.ClaimApply)
	}); err != nil {
		return err
	}
	if a.whole {
		a.lock.Content = a.content
	}
	return a.onServer(ctx, how.Timeout, protocol.EndApply)
}

// onServer waits until a server is up, and makes a call about the apply lock to the first that takes it.
func (a *Applying) onServer(ctx context.Context, timeout time.Duration,
	e protocol.Endpoint[protocol.ApplyLock, protocol.None]) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	call := func(p protocol.Peer) error {
		_, err := e.Call(ctx, a.op.Credential, p, a.lock)
		return err
	}
	if err := call(a.cluster.server); err == nil {
		return nil
	}
	if err := until(ctx, timeout, func(ctx context.Context) error {
		c, err := a.op.look(ctx, a.ClusterID())
		if err == nil {
			a.cluster = c
		}
		return err
	}); err != nil {
		return err
	}
	return a.cluster.onAnyServer(call)
}

func (a *Applying) change(t Target, how Rolling) task {
	o, began, wait := a.op, time.Now(), how.Timeout+undoMargin
	if t.Preview.Reboot {
		wait += o.Project.Config.Drain.Timeout + undoMargin
	}
	failed := func(err error) error {
		return hint.With(err, "read `prole-image logs %s`, fix the config, and run this again; "+
			"the nodes before it have the change", t.Name)
	}
	change := task{peer: t.peer, why: "a new config"}
	if t.stops() {
		change.down = wait
	}
	change.begin = func(ctx context.Context) error {
		if !t.Preview.Empty() {
			how.Tell("Changing " + t.Name)
		}
		call, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		request := protocol.Applying{Digest: t.revision, Timeout: how.Timeout}
		_, err := protocol.TryApply.Call(call, o.Credential, t.peer, request)
		// A change of the network may take the answer with it.
		if _, cut := errors.AsType[*net.OpError](err); t.Preview.Empty() || !cut && call.Err() == nil {
			return failed(err)
		}
		return nil
	}
	change.await = func(ctx context.Context) error {
		if t.Preview.Empty() {
			return nil
		}
		err := a.follow(ctx, t, wait)
		if err == nil && t.peer.Holder.IsServer() {
			err = o.awaitHealthy(ctx, a.ClusterID(), t.Name, how.Timeout)
		}
		if err == nil {
			how.Tell(fmt.Sprintf("%s is healthy with it after %v", t.Name, time.Since(began).Round(time.Second)))
		}
		return failed(err)
	}
	return change
}

// follow confirms a change once the node says that it is healthy, which also shows that it is in reach.
func (a *Applying) follow(ctx context.Context, t Target, wait time.Duration) error {
	var undone error
	err := until(ctx, wait, func(ctx context.Context) error {
		p, s, err := a.op.findAgain(ctx, t.peer)
		switch number := a.lock.Number; {
		case err != nil:
			return err
		case p.Holder.KeyID != t.peer.Holder.KeyID:
			return errors.New("it has not read its data disk yet")
		case s.Undone != nil && s.Undone.Number == number:
			undone = errors.New("it has undone the change, as " + s.Undone.Why)
			return nil
		case s.Trial != nil && s.Trial.Healthy && !s.Trial.Unattended:
			_, err := protocol.ConfirmApply.Call(ctx, a.op.Credential, p, protocol.Trial{Number: number})
			return cmp.Or(err, errors.New("it has only just been confirmed"))
		case s.Trial == nil && s.Revision == number && s.State == protocol.StateJoined:
			return nil
		case s.Reason != nil:
			return errors.New(s.Reason.Message)
		}
		return errors.New("it is not healthy with the change yet")
	})
	return cmp.Or(undone, err)
}
