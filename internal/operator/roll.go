package operator

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// Rolling says how a command goes from machine to machine.
type Rolling struct {
	// Timeout is how long each may take to be healthy again.
	Timeout time.Duration
	// Force stops a server whatever becomes of etcd's quorum.
	Force bool
	Tell  func(string)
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
	for i, name := range names {
		t, err := plan(i)
		if err == nil {
			err = o.do(ctx, how, t)
		}
		if err != nil {
			return fmt.Errorf("stopped at %s, after %d of %d: %w", name, i, len(names), err)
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
