//go:build linux

package firstboot

import (
	"context"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/units"
)

// Guard reports why k3s may not start in a role. It runs before every start.
// Its only change is to clear the way for a founding that was cut short, from which k3s would never recover.
func Guard(h host.Host, role config.Role) error {
	n, err := newNode(h)
	if err != nil {
		return err
	}
	if _, err := n.recognise(); err != nil {
		return err
	}
	if err := n.disks.Guard(); err != nil {
		return err
	}
	if err := n.load(); err != nil {
		return err
	}
	if err := n.mayStart(role); err != nil || !n.membership().Founding || !n.k3s.Etcd().Unfinished() {
		return err
	}
	h.Log.Warn("founding etcd again, as the first try was cut short")
	return n.k3s.Etcd().DropUnfinished()
}

// Drain cordons this node and evicts its pods, within the configured deadline.
// The node lifts the cordon after its next boot.
func Drain(ctx context.Context, h host.Host) error { return drainAs(ctx, h, "") }

// drainAs marks the cordon with suffix after the boot's ID. With any suffix, the next pass in this boot lifts it.
func drainAs(ctx context.Context, h host.Host, suffix string) error {
	n, err := newNode(h)
	if err != nil {
		return err
	}
	if err := n.load(); err != nil {
		return err
	}
	if !n.membership().Registered && !n.guest() {
		h.Log.Info("nothing to drain: this machine is not running as a node")
		return nil
	}
	client, err := kube.Open(n.k3s.Kubelet().Kubeconfig(), n.HTTP)
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(ctx, n.manifest.Drain.Timeout)
	defer cancel()
	d := n.drainer(client)
	d.BootID += suffix
	return d.Drain(ctx)
}

// StopK3sAtShutdown stops k3s ahead of its turn, which comes after that of the containers' scopes.
// Otherwise the kubelet would start again each container that StopContainers ends.
func StopK3sAtShutdown(ctx context.Context, h host.Host) error {
	_, err := h.Run(ctx, "systemctl", "stop", "--job-mode=ignore-dependencies", units.K3sServer, units.K3sAgent)
	return err
}

// StopContainers stops the containers and shims that a stopped k3s leaves, so that the data disk can be unmounted.
func StopContainers(ctx context.Context, h host.Host) error {
	n, err := newNode(h)
	if err != nil {
		return err
	}
	return n.stopPods(ctx)
}
