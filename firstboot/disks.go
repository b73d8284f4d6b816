//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/prole-image/prole-image/internal/node/apply"
	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/node/member"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/system"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/units"
)

// diskTimeout is for e2fsck, or for a full data disk that goes to a slow stick and back.
const diskTimeout = 12 * time.Hour

// disks holds the steps of storage. They are here, since a fault of storage stops k3s and may undo a change.
type disks struct {
	*service.K3s
	revisions *apply.Revisions
	election  *member.Election

	boots  system.Boots
	device string
	// unmoved says why a directory of data is still on the boot disk.
	unmoved error
	// halted is true once k3s and its pods have been stopped for a fault of storage.
	halted bool
}

func (d *disks) swapOff(ctx context.Context) error {
	d.Loop.Try("turn off swap on the boot disk", func() error {
		return d.Loop.Await(ctx, "turning off swap", time.Hour, d.Machine.Disks().SwapOffCard)
	})
	return nil
}

func (d *disks) mount(ctx context.Context) error {
	var device string
	err := d.Loop.Await(ctx, "checking its data disk", diskTimeout, into(&device, d.Machine.Disks().Mount))
	d.device = device
	// A boot disk that has yet to choose has never run k3s.
	if settling, ok := errors.AsType[storage.Settling](err); ok && !d.State.Ready() {
		d.Loop.WakeAfter(settling.Left)
		return err
	}
	if err != nil {
		return d.halt(ctx, err)
	}
	return nil
}

// guard lets the pass go on only with fit storage, and then reads who the node is.
func (d *disks) guard(ctx context.Context) error {
	if err := d.Machine.Disks().Guard(); err != nil {
		cause := d.halt(ctx, err)
		if !d.halted || !reason.Is(cause, reason.MountMissing) {
			return cause
		}
		// A move that was cut short fails the guard, until it is finished.
		return cmp.Or(d.movePaths(ctx, func(context.Context) error { return nil }), cause)
	}
	d.halted = false
	if d.State.Ready() {
		return nil
	}
	if err := d.State.Open(); err != nil {
		return err
	}
	d.DiskChanged()
	d.election.DiskReady()
	return d.Machine.Identify(ctx) // a member's name is on this disk
}

// check also brings to a healthy data disk what the boot disk has of the cluster's data.
func (d *disks) check(ctx context.Context) error {
	if err := d.Machine.Disks().Health(); err != nil {
		return err
	}
	// The node runs on as it has, and the guard blocks it if that is not safe.
	d.unmoved = d.movePaths(ctx, d.Unit.StopToMove)
	if d.unmoved != nil && d.Machine.Disks().Guard() != nil {
		return d.unmoved
	}
	return nil
}

func (d *disks) movePaths(ctx context.Context, stop loop.Func) error {
	disks := d.Machine.Disks()
	return d.Loop.Await(ctx, "moving data to its data disk", diskTimeout, func(job context.Context) error {
		return disks.MovePaths(job, d.Loop.Callback(job, stop))
	})
}

// halt stops everything that could write where it must not, and returns cause.
// A pulled disk stays mounted until then, so that writes fail and do not reach the boot disk.
func (d *disks) halt(ctx context.Context, cause error) error {
	justStarted := !d.State.Ready() && !d.halted
	d.State.Close()
	d.Loop.CancelJobs()
	d.API.Disconnect()
	if reason.Is(cause, reason.StepFailed) || ctx.Err() != nil {
		return cause // a passing fault of ours is no reason to stop the workloads
	}
	if justStarted {
		if undone := d.revisions.UndoNewProgram(ctx, cause); undone {
			return cause
		}
	}
	if !d.halted {
		if err := d.Unit.StopWorkloads(ctx); err != nil {
			d.Host.Log.Warn("cannot stop k3s and its containers", "error", err)
			return cause
		}
		d.halted = true
	}
	if reason.Is(cause, reason.DataDiskMissing) {
		d.device = ""
		if err := d.Machine.Disks().Release(ctx); err != nil {
			d.Host.Log.Warn("cannot unmount the lost disk", "error", err)
		}
	}
	return cause
}

// install copies the system to a disk, and reboots into that.
func (d *disks) install(ctx context.Context, claim protocol.Claim) error {
	if d.revisions.OnTrial() {
		return apply.ErrOnTrial
	}
	disks, role, boot := d.Machine.Disks(), d.Machine.Role(), d.State.Manifest.Boot
	if err := d.Loop.Await(ctx, "an install", diskTimeout, func(job context.Context) error {
		return disks.Install(job, claim.Disk, claim.Fingerprint, boot, d.quiesce(job, role, "install"))
	}); err != nil {
		d.Host.Log.Error("the install has failed", "error", err)
		return err
	}
	d.Loop.End()
	d.Loop.Reboot(ctx)
	return nil
}

// replace moves the data to another disk. The next pass goes on with the one that is then the node's.
func (d *disks) replace(ctx context.Context, claim protocol.Claim) (moved protocol.Moved, _ error) {
	if d.revisions.OnTrial() {
		return moved, apply.ErrOnTrial
	}
	disks, role := d.Machine.Disks(), d.Machine.Role()
	if disks == nil {
		return moved, state.ErrNoStorage
	}
	err := d.Loop.Await(ctx, "a move of its data", protocol.MoveTimeout, func(job context.Context) (err error) {
		moved, err = disks.Replace(job, claim.Disk, claim.Fingerprint, d.quiesce(job, role, "move"))
		return err
	})
	if err != nil {
		d.Host.Log.Error("the move has failed", "error", err)
	}
	return moved, err
}

// quiesce is for a job that copies the data disk. It drains the node, and stops all that writes there.
func (d *disks) quiesce(job context.Context, role config.Role, step string) func() error {
	return func() error {
		// The steps lift this cordon as soon as they run again.
		if err := service.DrainIfRunning(job, d.Host, role, "-"+step); err != nil {
			d.Host.Log.Warn("the drain has not finished", "error", err)
		}
		return d.Loop.Callback(job, func(ctx context.Context) error { return d.stopAll(ctx, step) })()
	}
}

func (d *disks) stopAll(ctx context.Context, step string) error {
	d.State.Close()
	d.Loop.CancelJobs()
	d.boots.End()
	d.Loop.BackTo(step)
	err := d.Unit.StopWorkloads(ctx)
	if d.Uplink.Tailnet.InUse() {
		err = errors.Join(err, d.Unit.Stop(ctx, units.Tailscaled))
	}
	return err
}
