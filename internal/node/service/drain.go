//go:build linux

package service

import (
	"context"

	"github.com/prole-image/prole-image/internal/node/drain"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// Drain cordons this node and evicts its pods, within the configured deadline. It reads what it needs from the disks,
// so any goroutine or process may call it. The next boot lifts the cordon; with a suffix, the next pass does.
func Drain(ctx context.Context, h host.Host, suffix string) error {
	return onOwnNode(ctx, h, suffix, drain.Node.Drain)
}

// Cordon is Drain without the evictions.
func Cordon(ctx context.Context, h host.Host) error { return onOwnNode(ctx, h, "", drain.Node.Cordon) }

func onOwnNode(ctx context.Context, h host.Host, suffix string, do func(drain.Node, context.Context) error) error {
	k, err := Load(h)
	if err != nil {
		return err
	}
	if !k.State.Member().Registered && k.State.Mode() == state.Ours {
		h.Log.Info("nothing to drain: this machine is not running as a node")
		return nil
	}
	client, err := kube.Open(k.Files.Kubelet().Kubeconfig(), h.HTTP)
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(ctx, k.State.Manifest.Drain.Timeout)
	defer cancel()
	return do(drain.Node{Client: client, Name: k.State.NodeName(), BootID: h.BootID() + suffix, Log: h.Log}, ctx)
}

// DrainIfRunning passes over a node that has no API to ask, and no kubelet to end its pods.
func DrainIfRunning(ctx context.Context, h host.Host, role config.Role, suffix string) error {
	if unit, err := h.Services.State(ctx, k3s.Unit(role)); unit != host.Active {
		return err
	}
	return Drain(ctx, h, suffix)
}

// Uncordon lifts a cordon of Drain that is due. node is from this pass's probe.
func (a *API) Uncordon(ctx context.Context) error {
	if a.own == nil {
		return nil // k3s has been stopped since
	}
	own := drain.Node{Client: a.client, Name: a.State.NodeName(), BootID: a.Host.BootID(), Log: a.Host.Log}
	own.Rejoined = a.rejoined
	a.rejoined = a.rejoined && a.own.Spec.Unschedulable
	return own.Uncordon(ctx, a.own)
}
