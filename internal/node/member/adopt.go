//go:build linux

package member

import (
	"cmp"
	"context"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// Adopt makes a member of a machine that was in the cluster before us.
// The first server makes the identity, and the others enrol with it.
func (e *Enrolment) Adopt(ctx context.Context) error {
	server, err := e.Uplink.Peers().FindServer(ctx)
	switch {
	case err == nil:
		err = e.join(ctx, server)
	case reason.Is(err, reason.NoServer) && e.Machine.Role() == config.RoleServer:
		err = e.inherit(ctx)
	case reason.Is(err, reason.NoServer):
		return &reason.Blocked{Code: reason.NotAdopted}
	}
	// The next pass is a member's.
	return cmp.Or[error](err, &reason.Blocked{Code: reason.K3sStarting})
}

func (e *Enrolment) inherit(ctx context.Context) error {
	if !e.State.Image().Role.MayInit() || e.Machine.ClusterID() != "" {
		return reason.NotAdopted.Errorf("This bundle's role, or the cluster that it pins, keeps it from being first.")
	}
	client, err := kube.Open(e.Files.AdminKubeconfig(), e.Host.HTTP)
	if err != nil {
		return err
	}
	defer client.Close()
	if first, err := admit.Inherit(ctx, client, e.Machine.Name(), e.State.KeyID()); err != nil || !first {
		return cmp.Or[error](err, &reason.Blocked{Code: reason.NoServer})
	}
	identity, err := e.State.Image().NewIdentity()
	if err != nil {
		return err
	}
	record, err := e.serverOf(identity)
	if err != nil {
		return err
	}
	own := e.State.Manifest
	record.URL, record.Registered = own.Adopted().URL, true
	record.Settings = protocol.Settings{Servers: 1, Join: own.Join, K3s: own.Adopted().Shared, Adopted: true}
	if e.Files.Etcd().Exists() {
		record.Settings.Servers = own.Servers
	}
	e.Host.Log.Info("adopted the cluster", "id", identity.ID()[:12], "name", e.Machine.Name())
	return e.State.Save(record)
}
