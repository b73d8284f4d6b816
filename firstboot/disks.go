//go:build linux

package firstboot

import (
	"context"

	"github.com/prole-image/prole-image/internal/reason"
)

func (n *node) mount(ctx context.Context) (err error) {
	if n.manifest.InPlace == nil {
		n.try("turn off swap on the card", func() error { return n.disks.SwapOffCard(ctx) })
	}
	if n.dataDisk, err = n.disks.Mount(ctx); err != nil {
		return n.halt(ctx, err)
	}
	return nil
}

// guard lets the pass go on only with sound storage, and then reads who the node is.
func (n *node) guard(ctx context.Context) error {
	if err := n.disks.Guard(); err != nil {
		return n.halt(ctx, err)
	}
	n.halted = false
	if !n.guarded {
		// It may be another disk than last time.
		if err := n.load(); err != nil {
			return err
		}
		key, err := n.store.Key()
		if err != nil {
			return err
		}
		n.keyID, n.done[choreImages], n.guarded = key.Fingerprint(), false, true
	}
	return nil
}

func (n *node) checkDisk(context.Context) error { return n.disks.Health() }

// halt stops everything that could write where it must not, and returns cause.
// A pulled disk stays mounted until then, so that writes fail and do not reach the card.
func (n *node) halt(ctx context.Context, cause error) error {
	n.guarded = false
	n.health.disconnect()
	if reason.Is(cause, reason.StepFailed) {
		return cause // a passing fault of ours is no reason to stop the workloads
	}
	if !n.halted {
		if err := n.stopWorkloads(ctx); err != nil {
			n.Log.Warn("cannot stop k3s and its containers", "error", err)
			return cause
		}
		n.halted = true
	}
	if reason.Is(cause, reason.DataDiskMissing) {
		n.dataDisk = ""
		if err := n.disks.Release(ctx); err != nil {
			n.Log.Warn("cannot unmount the lost disk", "error", err)
		}
	}
	return cause
}
