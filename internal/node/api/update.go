//go:build linux

package api

import (
	"context"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func (s handlers) serveUpdates() {
	protocol.UpdateOS.Handle(s.Server,
		func(ctx context.Context, by caller, u protocol.Update) (protocol.UpdateResult, error) {
			return s.node.UpdateOS(ctx, u, by.Name)
		})
	doOnServer(s, protocol.TakeTurn, func(a server, ctx context.Context, by caller, _ none) error {
		return admit.TakeTurn(ctx, a, by)
	})
	doOnServer(s, protocol.EndTurn, func(a server, ctx context.Context, by caller, _ none) error {
		return admit.EndTurn(ctx, a, by)
	})
}
