//go:build linux

package firstboot

import (
	"context"
	"fmt"

	"github.com/prole-image/prole-image/internal/firstboot/state"
	"github.com/prole-image/prole-image/internal/firstboot/trial"
)

// applySettings ends a trial that has its outcome, and gives a card that is older than the data disk what that has.
func (n *node) applySettings(ctx context.Context) (err error) {
	if n.trial, err = trial.Card(n.Root).Read(); err != nil {
		return err
	}
	if n.trial != nil && !n.trial.Open() {
		if err := n.finishTrial(ctx); err != nil {
			return err
		}
	}
	if err := n.trustOntoCard(); err != nil || n.trial != nil || n.member == nil {
		return err
	}
	if m := n.member; !m.Replan && (m.Applied.Number <= n.known.Revision || m.Undone != nil && m.Undone.Number == m.Applied.Number) {
		return nil
	}
	// The node runs on with what its card has, rather than not at all.
	return n.once(fmt.Sprint("take again ", n.member.Applied, n.member.Replan), func() error {
		r, err := n.store.Revisions().Read(n.member.Applied.Digest)
		var c change
		if err == nil {
			c, err = n.planChange(ctx, n.member.Applied.Digest, r)
		}
		if err == nil {
			c.Cluster = nil // the data disk has that already
			err = n.tryAlone(ctx, c)
		}
		if n.contact.behind = err; err != nil {
			return n.amend(func(m *state.Member) { m.Replan = false })
		}
		return nil
	})
}
