//go:build linux

// Package firstboot is the resident program of a node. It takes a machine from
// power-on into its cluster, and keeps it there, by running one list of steps
// again and again. Every step is cheap, and writes nothing, once its work is done.
package firstboot

import (
	"context"
	"slices"

	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/node/member"
	"github.com/prole-image/prole-image/internal/node/state"
)

// step is one call to the owner of some state. Several may share the name that `status` shows.
type step struct {
	name string
	run  loop.Func
	// on keeps a step to machines of one origin.
	on origin
	// lenient lets the pass go on after a failure, so that storage is still
	// guarded without a network, and k3s can still clear a full disk.
	lenient bool
	// meanwhile says whether the step also runs while a pass waits for a job.
	meanwhile func() bool
}

type origin int

const (
	flashed origin = iota + 1
	// inPlace is a machine that was running before us. Its network, swap and reboots are its owner's.
	inPlace
)

// machineSteps begin every pass.
func (n *node) machineSteps() []step {
	always := func() bool { return true }
	// The pass may be counting on a link that it has.
	offline := func() bool { return !n.Uplink.Address().IsValid() }
	return []step{
		{name: "identity", run: n.Machine.Identify},
		{name: "network", run: n.Uplink.Connect, on: flashed, lenient: true, meanwhile: offline},
		{name: "network", run: n.Uplink.Observe, on: inPlace, lenient: true, meanwhile: offline},
		{name: "announce", run: n.Uplink.Announce, meanwhile: always},
		{name: "announce", run: n.member.Election.Listen, meanwhile: always},
		{name: "cgroups", run: n.kernel.LoadModules, lenient: true}, // while systemd mounts the boot partition
		{name: "cgroups", run: n.kernel.MountBoot},
		{name: "update", run: n.updates.Watch},
		{name: "settings", run: n.firstBoot.TakeEntry},
		{name: "settings", run: n.setup.Step},
		{name: "cgroups", run: n.kernel.RepairCgroups, on: flashed},
		{name: "cgroups", run: n.kernel.CheckCgroups, on: inPlace},
		{name: "cgroups", run: n.kernel.LoadModules},
		{name: "storage", run: n.disks.swapOff, on: flashed},
		{name: "storage", run: n.disks.mount},
		{name: "guard", run: n.disks.guard},
		{name: "identity", run: n.Machine.CheckName},
		{name: "disk health", run: n.disks.check, lenient: true},
		{name: "disk health", run: n.disks.boots.Note},
		{name: "clock", run: n.Clock.Set},
		{name: "settings", run: n.firstBoot.TakeEntry}, // the data disk may name another entry
		{name: "settings", run: n.revisions.Resume},
		{name: "configure k3s", run: n.Binary.Prepare},
		{name: "tailscale", run: n.Uplink.Tailnet.Join},
	}
}

// clusterSteps follow once the data disk has told the mode. They are made for each pass,
// so what one hands to the next never outlives it.
func (n *node) clusterSteps(mode state.Mode) []step {
	var decision member.Decision
	start := func(ctx context.Context) error { return n.Unit.Start(ctx, n.revisions.OnTrial()) }

	if n.State.Member().Recovering != nil {
		return []step{
			{name: "recover", run: n.Uplink.CheckAddress},
			{name: "recover", run: n.Binary.Provide},
			{name: "recover", run: n.revisions.Configure},
			{name: "recover", run: n.Datastore.Recover},
		}
	}
	if mode == state.Ours {
		return []step{
			{name: "discover", run: n.Uplink.CheckAddress},
			{name: "discover", run: n.member.Contact.KeepInTouch},
			{name: "discover", run: into(&decision, n.member.Election.Discover)},
			{name: "enrol", run: func(ctx context.Context) error { return n.member.Enrolment.Enrol(ctx, decision) }},
			{name: "configure k3s", run: n.Config.FollowInit},
			{name: "configure k3s", run: n.Token.Resume},
			{name: "configure k3s", run: n.member.Contact.ConfirmMembership},
			{name: "configure k3s", run: n.Unit.Check},
			{name: "configure k3s", run: n.Uplink.KeepAddress},
			{name: "configure k3s", run: n.Binary.Provide},
			{name: "configure k3s", run: n.revisions.Configure},
			{name: "configure k3s", run: n.Config.ResetNodePassword},
			{name: "configure k3s", run: n.Datastore.FinishRestore},
			{name: "start", run: start},
			{name: "watch", run: n.member.Watch},
			{name: "uncordon", run: n.API.Uncordon},
			{name: "unlock", run: n.updates.After(n.revisions.ReleaseLock)},
			{name: "catch up", run: n.updates.After(n.revisions.CatchUp)},
			{name: "back up", run: n.backUp},
			{name: "update", run: n.updates.Window.Follow},
		}
	}

	// k3s has a cluster without us.
	steps := []step{
		{name: "configure k3s", run: n.Uplink.CheckAddress},
		{name: "configure k3s", run: n.Unit.Check},
		{name: "configure k3s", run: n.Binary.Provide},
		{name: "configure k3s", run: n.revisions.Configure},
		{name: "start", run: start},
		{name: "watch", run: n.Health.Watch},
		{name: "uncordon", run: n.API.Uncordon},
	}
	if mode == state.External {
		return slices.Insert(steps, 0, step{name: "configure k3s", run: n.Config.SaveExternalToken})
	}
	return append(steps, step{name: "adopt", run: n.member.Enrolment.Adopt})
}

// into makes a step of one that hands a value on.
func into[T any](value *T, run func(context.Context) (T, error)) loop.Func {
	return func(ctx context.Context) (err error) {
		*value, err = run(ctx)
		return err
	}
}
