//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/prole-image/prole-image/internal/node/addons"
	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/revision"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// serveApply answers the calls of `apply`.
func (n *node) serveApply(s *protocol.Server) {
	protocol.PutFile.Handle(s, func(_ context.Context, _ caller, f protocol.File, content io.Reader) (none, error) {
		if v := n.view.Load(); v.cred.Kind != trust.KindNode || v.disks.Guard() != nil {
			return none{}, errNoStorage
		}
		return none{}, n.store.Revisions().Put(f.Digest, content)
	})
	protocol.PreviewApply.Handle(s, func(ctx context.Context, _ caller, a protocol.Applying) (protocol.Preview, error) {
		var c change
		err := n.obey(ctx, func(ctx context.Context) (err error) {
			c, err = n.planSigned(ctx, a.Digest)
			return err
		})
		return c.Preview, err
	})
	protocol.TryApply.Handle(s, func(ctx context.Context, by caller, a protocol.Applying) (none, error) {
		return none{}, n.obey(ctx, func(ctx context.Context) error {
			c, err := n.planSigned(ctx, a.Digest)
			if err != nil {
				return err
			}
			n.Log.Info("an operator applies a revision", "operator", by.Name, "number", c.journal.Number)
			c.journal.Timeout = a.Timeout
			return n.tryChange(ctx, c)
		})
	})
	protocol.ConfirmApply.Handle(s, func(ctx context.Context, _ caller, t protocol.Trial) (none, error) {
		return none{}, n.obey(ctx, func(ctx context.Context) error {
			if on := n.trialStatus(); on == nil || on.Number != t.Number || !on.Healthy {
				return fmt.Errorf("revision %d is not on trial here, or the node is not healthy", t.Number)
			}
			return n.confirm(ctx)
		})
	})

	protocol.GetHistory.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, _ caller, _ none) (protocol.History, error) {
		return desk.History(ctx)
	}))
	protocol.ClaimApply.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, by caller, t protocol.ApplyLock) (none, error) {
		return none{}, desk.ClaimApply(ctx, by.Name, t)
	}))
	protocol.EndApply.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, _ caller, t protocol.ApplyLock) (none, error) {
		if t.Content == "" {
			return none{}, desk.EndApply(ctx, t)
		}
		r, err := desk.Revisions.Read(t.Digest)
		if err == nil {
			err = desk.EndApply(ctx, t)
		}
		if err != nil {
			return none{}, err
		}
		return none{}, addons.Replace(ctx, desk.Client, desk.Revisions.Path(r.Addons))
	}))
	protocol.FetchFile.Handle(s, n.sendFile)
}

// sendFile gives a member what it needs of the cluster's revision, and no more.
func (n *node) sendFile(ctx context.Context, by trust.Holder, f protocol.File, w io.Writer) error {
	desk, err := n.viewDesk()
	if err != nil {
		return err
	}
	history, err := desk.History(ctx)
	if err := cmp.Or(err, desk.IsMember(ctx, by)); err != nil {
		return err
	}
	current := history.Current.Digest
	if !by.IsServer() {
		if current, err = desk.Revisions.ForAgents(current); err != nil {
			return err
		}
	}
	r, err := desk.Revisions.Read(current)
	if err != nil {
		return err
	}
	if f.Digest != current && !slices.Contains(r.Needs("", true), f.Digest) || f.Digest == r.Addons && !by.IsServer() {
		return errors.New("that file is not this node's to have")
	}
	file, err := os.Open(desk.Revisions.Path(f.Digest))
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(w, file)
	return err
}

var errOnTrial = errors.New("an earlier change is still on trial on this node; it is confirmed or undone within its deadline")

// planSigned plans a revision that the node has not taken before. The result may only say which files it lacks.
func (n *node) planSigned(ctx context.Context, digest revision.Digest) (c change, err error) {
	switch store := n.store.Revisions(); {
	case n.member == nil || !n.guarded:
		return c, errors.New("this machine is not a member whose storage is ready")
	case n.trial != nil:
		return c, errOnTrial
	case len(store.Lacks(digest)) > 0:
		c.Lacks = []revision.Digest{digest}
		return c, nil
	}
	r, signer, err := n.store.Revisions().Verify(digest, n.cred)
	if err == nil && slices.Contains(n.trusted().RevokedOperators, signer.Name) {
		err = fmt.Errorf("revision %d is signed by %s, who has been revoked", r.Number, signer.Name)
	}
	if err == nil && r.AgentsOnly && n.isServer() {
		err = fmt.Errorf("this form of revision %d is for agents", r.Number)
	}
	if err != nil {
		return c, err
	}
	return n.planChange(ctx, digest, r)
}
