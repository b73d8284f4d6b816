//go:build linux

package firstboot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/revision"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func (n *node) tryAlone(ctx context.Context, c change) error {
	c.journal.Unattended, c.journal.Timeout = true, unattendedPatience
	return n.tryChange(ctx, c)
}

// catchUp takes a revision that the node has missed, and confirms it once the node is healthy with it.
func (n *node) catchUp(ctx context.Context) error {
	if on := n.trialStatus(); on != nil {
		if on.Unattended && on.Healthy {
			n.onCard("confirm a change", n.confirm(ctx))
		}
		return nil
	}
	contact, undone := &n.contact, n.member.Undone
	if n.fetching != nil {
		select {
		case err := <-n.fetching:
			n.fetching = nil
			if err != nil {
				contact.behind, contact.triedToTake = err, n.Now()
			}
		default:
			return nil
		}
	}
	wanted := contact.current.Number
	tried := undone != nil && undone.Number >= wanted
	if wanted <= n.known.Revision || tried || !n.due(contact.triedToTake, time.Minute) {
		return nil
	}
	// The node is sound without it.
	if err := n.take(ctx, contact.current); n.fetching == nil {
		contact.behind, contact.triedToTake = err, n.Now()
	}
	return nil
}

// take may only begin a download: first of the revision, and then of what that names. The steps go on meanwhile.
func (n *node) take(ctx context.Context, ref protocol.RevisionRef) error {
	background := ctx
	ctx, cancel := context.WithTimeout(ctx, orderTimeout)
	defer cancel()
	c, err := n.planSigned(ctx, ref.Digest)
	switch {
	case err != nil:
		return err
	case len(c.Lacks) > 0:
		servers := slices.Collect(n.servers(ctx))
		servers = slices.DeleteFunc(servers, func(p protocol.Peer) bool { return !n.canServe(p) })
		done, cred, store := make(chan error, 1), n.cred, n.store.Revisions()
		go func() { done <- fetch(background, cred, servers, store, c.Lacks) }()
		n.fetching = done
		return nil
	// A server's word does not make an old revision a new one.
	case c.journal.Number != ref.Number:
		return fmt.Errorf("revision %d is signed with another number", ref.Number)
	case len(c.Irreversible) > 0:
		return errors.New("it could not undo " + c.Irreversible[0])
	case c.MayStopK3s():
		if err := n.lockStop(ctx, "a new config"); err != nil {
			return err
		}
	}
	n.Log.Info("catching up", "revision", ref.Number)
	return n.tryAlone(ctx, c)
}

// fetch gets each file from the first server that has it.
func fetch(ctx context.Context, cred *trust.Credential, servers []protocol.Peer,
	store revision.Store, files []revision.Digest,
) error {
	ctx, cancel := context.WithTimeout(ctx, copyTimeout)
	defer cancel()
	for _, digest := range files {
		failed := errors.New("no other server answers")
		for _, p := range servers {
			var file io.ReadCloser
			if file, failed = protocol.FetchFile.Open(ctx, cred, p, protocol.File{Digest: digest}); failed == nil {
				failed = errors.Join(store.Put(digest, file), file.Close())
			}
			if failed == nil {
				break
			}
		}
		if failed != nil {
			return failed
		}
	}
	return nil
}
