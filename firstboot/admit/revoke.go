package admit

import (
	"context"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/reason"
	"github.com/prole-image/prole-image/internal/trust"
)

// Revoke ends image credentials on every server. Nothing brings one back.
func (d *Desk) Revoke(ctx context.Context, asked discovery.Revocation) (ended discovery.Revocation, err error) {
	err = retry(ctx, func() error {
		cluster, err := load[clusterRecord](ctx, d.Client, clusterRecordName)
		if err != nil {
			return err
		}
		cluster.Value.Revoked = max(cluster.Value.Revoked, asked.Generation)
		ended.Generation = cluster.Value.Revoked
		return cluster.swap(ctx, d.Client)
	})
	return ended, err
}

// refuseRevoked lets every member pass, whatever card it once came with.
func (d *Desk) refuseRevoked(ctx context.Context, caller trust.Holder) error {
	if caller.Kind != trust.KindImage {
		return nil
	}
	cluster, err := load[clusterRecord](ctx, d.Client, clusterRecordName)
	if err == nil && caller.Generation <= cluster.Value.Revoked {
		return reason.Revoked.Errorf("It is of generation %d.", caller.Generation)
	}
	return err
}
