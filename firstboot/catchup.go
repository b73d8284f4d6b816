//go:build linux

package firstboot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/prole-image/prole-image/internal/protocol"
	"github.com/prole-image/prole-image/internal/revision"
)

func (n *node) tryAlone(ctx context.Context, c change) error {
	c.journal.Unattended, c.journal.Patience = true, unattendedPatience
	return n.tryChange(ctx, c)
}

// catchUp takes a revision that the node has missed, and confirms it once the node is healthy with it.
func (n *node) catchUp(ctx context.Context) error {
	if on := n.trialStatus(); on != nil {
		if on.Unattended && on.Sound {
			return n.confirm(ctx)
		}
		return nil
	}
	contact, undone := &n.contact, n.member.Undone
	if contact.current.Number <= n.known.Revision || undone != nil && undone.Number >= contact.current.Number || !n.due(contact.triedToTake, time.Minute) {
		return nil
	}
	// The node is sound without it.
	contact.behind, contact.triedToTake = n.take(ctx, contact.current), n.Now()
	return nil
}

func (n *node) take(ctx context.Context, ref protocol.RevisionRef) error {
	c, err := n.planSigned(ctx, ref.Digest)
	// The first round fetches the revision, and the second what that names.
	for round := 0; err == nil && len(c.Lacks) > 0 && round < 2; round++ {
		if err = n.fetch(ctx, c.Lacks); err == nil {
			c, err = n.planSigned(ctx, ref.Digest)
		}
	}
	switch {
	case err != nil:
		return err
	// A server's word does not make an old revision a new one.
	case c.journal.Number != ref.Number:
		return fmt.Errorf("revision %d is signed with another number", ref.Number)
	case len(c.Irreversible) > 0:
		return errors.New("it could not undo " + c.Irreversible[0])
	case c.Disrupts:
		if err := n.spare(ctx); err != nil {
			return err
		}
	}
	n.Log.Info("catching up", "revision", ref.Number)
	return n.tryAlone(ctx, c)
}

func (n *node) fetch(ctx context.Context, digests []revision.Digest) error {
	ctx, cancel := context.WithTimeout(ctx, copyTimeout)
	defer cancel()
	store, failed := n.store.Revisions(), errors.New("no other server answers")
	for p := range n.servers(ctx) {
		for _, digest := range store.Lacks(digests...) {
			if !n.canServe(p) {
				break
			}
			var file io.ReadCloser
			if file, failed = protocol.FetchFile.Open(ctx, n.cred, p, protocol.File{Digest: digest}); failed == nil {
				failed = errors.Join(store.Put(digest, file), file.Close())
			}
		}
		if len(store.Lacks(digests...)) == 0 {
			return nil
		}
	}
	return failed
}
