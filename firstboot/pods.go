//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"errors"
	"net/netip"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/network"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// vipFile holds the cluster's virtual IP once this server has seen it, for when the API can no longer be asked.
const vipFile = paths.RunDir + "/vip"

// stopPods stops the containers that a stopped k3s has left, each within its grace period.
func (n *node) stopPods(ctx context.Context) error {
	// Once begun it is finished, since an early end would kill what is still saving.
	err := n.StopPods(context.WithoutCancel(ctx), n.path(cmp.Or(n.k3s.DataDir, k3s.DefaultDataDir)), n.manifest.Drain.Timeout)
	// A kube-vip that did not end cleanly leaves its address, and another server takes that too.
	if vip, _ := netip.ParseAddr(n.read(vipFile)); vip.IsValid() {
		err = errors.Join(err, network.DropVirtual(vip))
	}
	return err
}
