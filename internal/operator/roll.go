package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/prole-image/prole-image/internal/hint"
	"github.com/prole-image/prole-image/internal/protocol"
)

// undoMargin is how long after its deadline a node may take to be back with the old settings.
const undoMargin = 5 * time.Minute

// Run changes one node after another, and stops at the first that fails. patience is how long each may take to be healthy.
func (a *Applying) Run(ctx context.Context, patience time.Duration, tell func(string)) (err error) {
	a.turn.For = patience + undoMargin
	if err := a.onServer(ctx, patience, protocol.ClaimApply); err != nil {
		return hint.With(fmt.Errorf("nothing was changed: %w", err), "agree with the other operator, and run this again")
	}
	defer func() {
		if err != nil {
			// If no server hears this, the turn runs out by itself.
			_ = a.onServer(context.WithoutCancel(ctx), 15*time.Second, protocol.EndApply)
		}
	}()
	a.op.Lock.Revision = a.turn.Number
	if err := a.op.Lock.Save(); err != nil {
		return err
	}
	for i, t := range a.Nodes {
		if err := a.change(ctx, t, patience, tell); err != nil {
			return hint.With(fmt.Errorf("stopped at %s, after %d of %d: %w", t.Name, i, len(a.Nodes), err),
				"read `prole-image logs %s`, mend the config, and run this again; the nodes before it have the change", t.Name)
		}
	}
	if a.whole {
		a.turn.Content = a.content
	}
	return a.onServer(ctx, patience, protocol.EndApply)
}

// onServer waits until a server is up, and makes a call about the turn to the first that takes it.
func (a *Applying) onServer(ctx context.Context, patience time.Duration, call protocol.Endpoint[protocol.Turn, protocol.None]) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if _, err := call.Call(ctx, a.op.Credential, a.cluster.server, a.turn); err == nil {
		return nil
	}
	err := until(ctx, func() error {
		c, err := a.op.look(ctx, a.ClusterID())
		if err == nil {
			a.cluster = c
		}
		return err
	})
	for _, p := range a.cluster.peers {
		if ctx.Err() == nil && p.Serves("") && p.Holder.ClusterID == a.ClusterID() {
			if _, err = call.Call(ctx, a.op.Credential, p, a.turn); err == nil {
				break
			}
		}
	}
	return err
}

func (a *Applying) change(ctx context.Context, t Target, patience time.Duration, tell func(string)) error {
	o, began := a.op, time.Now()
	if err := a.onServer(ctx, patience, protocol.ClaimApply); err != nil {
		return err
	}
	if t.Preview.Disrupts && t.peer.Holder.IsServer() {
		c, err := o.look(ctx, a.ClusterID())
		if err := cmp.Or(err, c.spare(t.Name)); err != nil {
			return err
		}
	}
	if !t.Preview.Empty() {
		tell("Changing " + t.Name)
	}
	call, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	_, err := protocol.TryApply.Call(call, o.Credential, t.peer, protocol.Applying{Digest: a.turn.Digest, Patience: patience})
	// A change of the network may take the answer with it.
	if _, cut := errors.AsType[*net.OpError](err); t.Preview.Empty() || err != nil && !cut && call.Err() == nil {
		return err
	}
	wait := patience + undoMargin
	if t.Preview.Reboot {
		wait += o.Project.Config.Drain.Timeout + undoMargin
	}
	if err := a.follow(ctx, t, wait); err != nil {
		return err
	}
	if t.peer.Holder.IsServer() {
		if _, err := o.awaitSound(ctx, a.ClusterID(), t.Name, patience); err != nil {
			return err
		}
	}
	tell(fmt.Sprintf("%s is healthy with it after %v", t.Name, time.Since(began).Round(time.Second)))
	return nil
}

// follow confirms a change once the node says that it is healthy, which also shows that it is in reach.
func (a *Applying) follow(ctx context.Context, t Target, wait time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	var undone error
	err := until(ctx, func() error {
		p, s, err := a.op.findAgain(ctx, t.peer)
		switch number := a.turn.Number; {
		case err != nil:
			return err
		case p.Holder.KeyID != t.peer.Holder.KeyID:
			return errors.New("it has not read its data disk yet")
		case s.Undone != nil && s.Undone.Number == number:
			undone = errors.New("it has undone the change, as " + s.Undone.Why)
			return nil
		case s.Trial != nil && s.Trial.Sound && !s.Trial.Unattended:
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
