//go:build linux

// Package command is what runs once, beside the node's own program: the hooks of its units, and what root types.
package command

import (
	"context"
	"errors"

	"github.com/prole-image/prole-image/internal/node/apply"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/shutdown"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/units"
)

// Guard reports why k3s may not start in a role. It runs before every start. Its only change
// is to clear the way for a first start of etcd that was cut short, from which k3s would never recover.
func Guard(h host.Host, role config.Role) error {
	k, err := service.New(h)
	if err != nil {
		return err
	}
	if err := k.Machine.Recognise(); err != nil {
		return err
	}
	if err := k.Machine.Disks().Guard(); err != nil {
		return err
	}
	if err := k.State.Load(); err != nil {
		return err
	}
	if err := k.Unit.MayStart(role); err != nil || !k.State.Member().Initialising || !k.Files.Etcd().Unfinished() {
		return err
	}
	h.Log.Warn("initialising etcd again, as the first try was cut short")
	return k.Files.Etcd().DropUnfinished()
}

// Drain cordons this node and evicts its pods, until its next boot. Our own shutdown has done that, or waives it.
func Drain(ctx context.Context, h host.Host) error {
	if shutdown.Begun(h) {
		return nil
	}
	return service.Drain(ctx, h, "")
}

// Undo takes back a change of `apply` that is not confirmed in time.
func Undo(ctx context.Context, h host.Host) error { return apply.Undo(ctx, h) }

// StopK3sAtShutdown stops k3s ahead of its turn, which comes after that of the containers' scopes.
// Otherwise the kubelet would start again each container that StopContainers ends.
func StopK3sAtShutdown(ctx context.Context, h host.Host) error {
	_, err := h.Run(ctx, "systemctl", "stop", "--job-mode=ignore-dependencies", units.K3sServer, units.K3sAgent)
	return err
}

// StopContainers stops the containers and shims that a stopped k3s leaves, so that the data disk can be unmounted.
func StopContainers(ctx context.Context, h host.Host) error {
	k, err := service.New(h)
	if err != nil {
		return err
	}
	return k.Unit.StopPods(ctx)
}

// stopAll stops the node's own program first, or it would repair what is being taken apart.
func stopAll(ctx context.Context, k *service.K3s) error {
	return errors.Join(k.Unit.Stop(ctx, units.Firstboot), k.Unit.StopWorkloads(ctx))
}
