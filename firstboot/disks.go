//go:build linux

package firstboot

import (
	"cmp"
	"context"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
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
		cause := n.halt(ctx, err)
		if !n.halted || !reason.Is(cause, reason.MountMissing) {
			return cause
		}
		// A move that was cut short fails the guard, until it is finished.
		return cmp.Or(n.disks.MovePaths(ctx, func() error { return nil }), cause)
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

// checkDisk also brings to a healthy data disk what the card has of the cluster's data.
func (n *node) checkDisk(ctx context.Context) error {
	if err := n.disks.Health(); err != nil {
		return err
	}
	// The node runs on as it has, and the guard blocks it if that is not safe.
	n.unmoved = n.disks.MovePaths(ctx, func() error { return n.stopForMove(ctx) })
	if n.unmoved != nil && n.disks.Guard() != nil {
		return n.unmoved
	}
	return nil
}

// stopForMove leaves it to the start step to bring k3s back.
func (n *node) stopForMove(ctx context.Context) error {
	state, err := n.Services.State(ctx, k3s.Unit(n.role()))
	if err == nil && state == host.Active {
		err = n.lockStop(ctx, "a move of its data")
	}
	if err != nil {
		return err
	}
	n.health.disconnect()
	n.progress = progress{state: protocol.StateStarting, step: "storage"}
	n.publish()
	return n.stopWorkloads(ctx)
}

// halt stops everything that could write where it must not, and returns cause.
// A pulled disk stays mounted until then, so that writes fail and do not reach the card.
func (n *node) halt(ctx context.Context, cause error) error {
	justStarted := !n.guarded && !n.halted
	n.guarded = false
	n.health.disconnect()
	if reason.Is(cause, reason.StepFailed) {
		return cause // a passing fault of ours is no reason to stop the workloads
	}
	if justStarted {
		if undone := n.undoNewProgram(ctx, cause); undone {
			return cause
		}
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
