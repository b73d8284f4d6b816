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
	doOnServer(s, protocol.TakeTurn, (*admit.Server).TakeTurn)
	doOnServer(s, protocol.EndTurn, (*admit.Server).EndTurn)
}
