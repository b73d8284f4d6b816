//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// adoptionMark is there from an install over a running k3s until the machine is a member.
const adoptionMark = paths.NodeDir + "/adopting"

var errGuest = errors.New("this machine's k3s is in a cluster that is not ours")

func (n *node) adopting() bool {
	if n.member != nil || n.manifest.Adopted() == nil {
		return false
	}
	_, err := os.Stat(n.path(adoptionMark))
	return err == nil
}

func (n *node) endAdoption() error {
	if n.manifest.Adopted() == nil {
		return nil
	}
	return livefs.Write(n.Root, plan.Remove(adoptionMark, ""))
}

// guest reports whether k3s runs here without a membership of ours.
func (n *node) guest() bool { return n.member == nil && n.manifest.External != nil || n.adopting() }

func (n *node) configureGuest(ctx context.Context) error {
	if err := n.checkAddress(); err != nil {
		return err
	}
	if external := n.manifest.External; external != nil {
		if err := n.k3s.Tokens().Save(k3s.Tokens{Token: string(external.Token)}); err != nil {
			return err
		}
	}
	if err := n.mayStart(n.role()); err != nil {
		return err
	}
	if err := n.provideBinary(ctx, false); err != nil {
		return err
	}
	return n.writeK3sConfig(ctx)
}

// watchGuest has no server of ours to ask what is wrong, so it mends nothing.
func (n *node) watchGuest(ctx context.Context) error {
	err := n.probe(ctx)
	if err == nil {
		n.health.wasWell, n.health.unwellSince = true, time.Time{}
		return n.renew(ctx)
	}
	n.health.disconnect()
	n.health.unwellSince = cmp.Or(n.health.unwellSince, n.Now())
	if n.health.wasWell {
		return n.explainExits(ctx, reason.K3sUnhealthy)
	}
	return n.explainExits(ctx, reason.K3sStarting)
}

// adopt makes a member of a machine that was in the cluster before us. The first server makes the identity, and the others enrol with it.
func (n *node) adopt(ctx context.Context) error {
	if !n.adopting() {
		return nil
	}
	server, err := n.findServer(ctx)
	switch {
	case err == nil:
		err = n.join(ctx, server)
	case reason.Is(err, reason.NoServer) && n.role() == config.RoleServer:
		err = n.inherit(ctx)
	case reason.Is(err, reason.NoServer):
		return &reason.Blocked{Code: reason.NotAdopted}
	}
	// The next pass is a member's.
	return cmp.Or[error](err, &reason.Blocked{Code: reason.K3sStarting})
}

func (n *node) inherit(ctx context.Context) error {
	if !n.image.Role.MayInit() || n.clusterID() != "" {
		return reason.NotAdopted.Errorf("This bundle's role, or the cluster that it pins, does not let it be the first.")
	}
	client, err := kube.Open(n.k3s.AdminKubeconfig(), n.HTTP)
	if err != nil {
		return err
	}
	defer client.Close()
	if first, err := admit.Inherit(ctx, client, n.name, n.keyID); err != nil || !first {
		return cmp.Or[error](err, &reason.Blocked{Code: reason.NoServer})
	}
	identity, err := n.image.NewIdentity()
	if err != nil {
		return err
	}
	m, err := n.serverOf(identity)
	if err != nil {
		return err
	}
	adopted := n.manifest.Adopted()
	m.URL, m.Registered = adopted.URL, true
	m.Settings = protocol.Settings{Servers: 1, Join: n.manifest.Join, K3s: adopted.Shared, Adopted: true}
	if n.k3s.Etcd().Exists() {
		m.Settings.Servers = n.manifest.Servers
	}
	n.Log.Info("adopted the cluster", "id", identity.ID()[:12], "name", n.name)
	return n.save(m)
}
