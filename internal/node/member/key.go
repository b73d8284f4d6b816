//go:build linux

package member

import (
	"context"
	"errors"
	"fmt"

	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// learn takes from a server's answer the revocations and the cluster key, where those are newer.
func (c *Contact) learn(ctx context.Context, t protocol.Trust) error {
	if err := c.State.Revoke(t.RevokedOperators...); err != nil || t.Handover == nil {
		return err
	}
	self := c.State.Credential()
	next, _, err := t.Handover.Node(self)
	if err != nil {
		return fmt.Errorf("take the new cluster key: %w", err)
	}
	// A server that has joined since keeps the handover too, for the members that were off.
	joinedSince := next.KeyFingerprint() == self.KeyFingerprint() && c.State.Trust().Handover == nil
	if !next.Follows(self) && !joinedSince {
		return nil
	}
	return c.takeKey(ctx, t.Handover)
}

func (c *Contact) takeKey(ctx context.Context, h *trust.Handover) error {
	if err := c.State.TakeHandover(h); err != nil {
		return fmt.Errorf("take the new cluster key: %w", err)
	}
	return c.API.KeyChanged(ctx)
}

// ReplaceKey has a server take a new cluster key, which the other members then learn from it.
func (c *Contact) ReplaceKey(ctx context.Context, h *trust.Handover) error {
	if !c.State.IsServer() || !c.State.Ready() {
		return state.ErrNoStorage
	}
	switch next, _, err := h.Node(c.State.Credential()); {
	case err != nil:
		return err
	case !next.Follows(c.State.Credential()):
		return errors.New("the new key does not name the one that this cluster has")
	}
	return c.takeKey(ctx, h)
}
