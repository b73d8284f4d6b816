//go:build linux

package firstboot

import (
	"context"

	"github.com/prole-image/prole-image/internal/config"
	"github.com/prole-image/prole-image/internal/firstboot/machine"
	"github.com/prole-image/prole-image/internal/kube"
)

// Guard reports why k3s may not start in a role. It runs before every start.
// Its only change is to clear the way for a founding that was cut short, from which k3s would never recover.
func Guard(h machine.Host, role config.Role) error {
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
	if err := n.mayStart(role); err != nil || !n.membership().Founding || !n.k3s.EtcdUnfinished() {
		return err
	}
	h.Log.Warn("founding etcd again, as the first try was cut short")
	return n.k3s.DropUnfinishedEtcd()
}

// Drain cordons this node and evicts its pods, within the configured deadline.
// The node lifts the cordon after its next boot.
func Drain(ctx context.Context, h machine.Host) error {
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
	client, err := kube.Open(n.k3s.KubeletKubeconfig())
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(ctx, n.manifest.Drain.Timeout)
	defer cancel()
	return n.drainer(client).Drain(ctx)
}

// StopContainers ends the containers and shims that a stopped k3s leaves, so that the data disk can be unmounted.
func StopContainers(h machine.Host) error {
	n, err := newNode(h)
	if err != nil {
		return err
	}
	return n.k3s.KillContainers()
}
