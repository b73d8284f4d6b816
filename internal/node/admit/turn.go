package admit

import (
	"context"
	"fmt"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

const turnName = "prole-update-turn"

// turn names the one node that may update itself. Unlike the lock on stops it is
// for agents too, and never expires: a node that is not back must hold the others up.
type turn struct {
	Node string `json:"node,omitempty"`
}

// TakeTurn gives the turn if every other member is Ready, and none of them has it or the lock on stops.
func TakeTurn(ctx context.Context, s *Server, caller trust.Holder) error {
	if err := s.IsMember(ctx, caller); err != nil {
		return err
	}
	stop, err := kube.Load[stopLock](ctx, s.Client, stopLockName)
	if err != nil {
		return err
	}
	// An operator is at work on a server, or the cluster is being shut down.
	if l := stop.Value; l.All || l.Server != caller.Name {
		if err := l.admits(stopLock{Taken: s.now()}, []election.Voter{{Name: l.Server}}); err != nil {
			return err
		}
	}
	_, err = kube.Update(ctx, s.Client, turnName, func(t *turn) error {
		members, err := s.Members(ctx)
		for _, m := range members {
			switch {
			case m.Name == caller.Name:
			case m.Name == t.Node:
				return fmt.Errorf("one node updates at a time, and %s has not finished", m.Name)
			case !m.Ready:
				return fmt.Errorf("%s is not Ready", m.Name)
			}
		}
		t.Node = caller.Name
		return err
	})
	return err
}

// EndTurn is for a node that is healthy with its updates, or has not begun them.
func EndTurn(ctx context.Context, s *Server, caller trust.Holder) error {
	if err := s.IsMember(ctx, caller); err != nil {
		return err
	}
	return kube.Retry(func() error {
		r, err := kube.Load[turn](ctx, s.Client, turnName)
		if err != nil || r.Value.Node != caller.Name {
			return err
		}
		r.Value = turn{}
		return r.Swap(ctx)
	})
}
