//go:build linux

package firstboot

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/trial"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

var errAgentsCard = errors.New("this server's card has only an agent's settings")

// dropServersFiles clears an agent's data disk of the revisions that an earlier release gave to every node.
func (n *node) dropServersFiles() {
	if n.isServer() {
		return
	}
	if err := n.store.Revisions().DropServers(n.member.Applied.Digest); err != nil {
		n.Log.Warn("cannot delete an old revision", "error", err)
	}
}

// applySettings ends a trial that has its outcome, and gives a card that is older than the data disk what that has.
func (n *node) applySettings(ctx context.Context) (err error) {
	n.trial, err = trial.At(n.Root).Read()
	if err == nil && n.trial != nil && !n.trial.Open() {
		err = n.finishTrial(ctx)
	}
	n.onCard("end the trial of a change", err)
	onTrial := n.trial != nil || err != nil
	if err := n.trustOntoCard(); err != nil || onTrial || n.member == nil {
		return err
	}
	if n.isServer() && (n.manifest.AgentsOnly || n.manifest.Role == config.RoleAgent) {
		// The card is as new as no revision of the servers', so the node takes the last one again.
		n.try("take a server's settings", func() error {
			n.known.Revision, n.contact.behind = 0, errAgentsCard
			return nil
		})
	}
	// A power cut may have come between the end of a change and the deletion of what it replaced.
	n.try("delete old settings", func() error {
		n.dropServersFiles()
		return os.RemoveAll(n.path(paths.TrialDir))
	})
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
