//go:build linux

package api

import (
	"cmp"
	"context"
	"io"
	"slices"

	"github.com/prole-image/prole-image/internal/node/addons"
	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/drain"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/revision"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func (s handlers) serveApply() {
	protocol.PutFile.Handle(s.Server, func(_ context.Context, _ caller, f protocol.File, r io.Reader) (none, error) {
		if now := s.node.Snapshot(); now.Credential.Kind != trust.KindNode || now.Disks.Guard() != nil {
			return none{}, state.ErrNoStorage
		}
		return none{}, s.revisions.Put(f.Digest, r)
	})
	protocol.PreviewApply.Handle(s.Server,
		func(ctx context.Context, _ caller, a protocol.Applying) (protocol.Preview, error) {
			return s.node.Preview(ctx, a.Digest)
		})
	do(s, protocol.TryApply, func(ctx context.Context, by caller, a protocol.Applying) error {
		return s.node.Try(ctx, a, by.Name)
	})
	do(s, protocol.ConfirmApply, func(ctx context.Context, _ caller, t protocol.Trial) error {
		return s.node.Confirm(ctx, t.Number)
	})

	onServer(s, protocol.GetHistory,
		func(a server, ctx context.Context, _ caller, _ none) (protocol.History, error) {
			history, err := a.History(ctx)
			if err == nil {
				history.Hardware, err = admit.Hardware(ctx, a)
			}
			return history, err
		})
	onServer(s, protocol.ListBudgets,
		func(a server, ctx context.Context, _ caller, _ none) ([]protocol.Budget, error) {
			return drain.Budgets(ctx, a.Client)
		})
	doOnServer(s, protocol.ClaimApply, func(a server, ctx context.Context, by caller, l protocol.ApplyLock) error {
		return a.ClaimApply(ctx, by.Name, l)
	})
	doOnServer(s, protocol.EndApply, func(a server, ctx context.Context, _ caller, l protocol.ApplyLock) error {
		if l.Content == "" {
			return a.EndApply(ctx, l)
		}
		r, err := s.revisions.Read(l.Digest)
		if err == nil {
			err = a.EndApply(ctx, l)
		}
		if err != nil {
			return err
		}
		return addons.Replace(ctx, a.Client, s.revisions.Path(r.Addons))
	})
	protocol.FetchFile.Handle(s.Server, s.sendRevisionFile)
}

// sendRevisionFile gives a member what it needs of the cluster's revision, and no more.
func (s handlers) sendRevisionFile(ctx context.Context, by caller, f protocol.File, w io.Writer) error {
	a, err := s.serving()
	if err != nil {
		return err
	}
	history, err := a.History(ctx)
	if err := cmp.Or(err, a.IsMember(ctx, by)); err != nil {
		return err
	}
	current := history.Current.Digest
	if !by.IsServer() {
		current, err = s.revisions.ForAgents(current)
		if err != nil {
			return err
		}
	}
	r, err := s.revisions.Read(current)
	if err != nil {
		return err
	}
	switch {
	case f.Digest == current:
	case !by.IsServer():
		hardware, err := admit.Hardware(ctx, a)
		if err := cmp.Or(err, r.Permits(f.Digest, by.Name, hardware[by.Name])); err != nil {
			return err
		}
	case !slices.Contains(r.Needs("", true), f.Digest):
		return revision.ErrNotItsOwn
	}
	return sendFile(w, s.revisions.Path(f.Digest))
}
