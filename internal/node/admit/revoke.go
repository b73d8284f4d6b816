package admit

import (
	"context"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// Revoke ends image credentials on every server. Nothing brings one back.
func (d *Server) Revoke(ctx context.Context, asked protocol.Revocation) (protocol.Revocation, error) {
	cluster, err := update(ctx, d.Client, clusterRecordName, func(c *clusterRecord) error {
		c.Revoked = max(c.Revoked, asked.Generation)
		return nil
	})
	return protocol.Revocation{Generation: cluster.Revoked}, err
}
