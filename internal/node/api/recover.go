//go:build linux

package api

import (
	"context"
	"errors"

	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func (s handlers) serveRecovery() {
	protocol.InspectEtcd.Handle(s.Server, s.inspectEtcd)
	do(s, protocol.Recover, func(ctx context.Context, by caller, r protocol.Recovery) error {
		s.host.Log.Warn("an operator recovers the cluster from this server", "operator", by.Name)
		return s.node.Recover(ctx, r)
	})
}

func (s handlers) inspectEtcd(ctx context.Context, by caller, _ none) (found protocol.EtcdState, err error) {
	now, etcd := s.node.Snapshot(), s.files.Etcd()
	found.Servers, found.Recovering = now.Servers, now.Recovering
	switch {
	case by.Kind != trust.KindOperator && (!by.IsServer() || by.ClusterID != now.Credential.ClusterID):
		return found, errors.New("only operators and this cluster's servers may ask")
	case found.Recovering:
		return found, nil
	case !etcd.Exists():
		return found, errors.New("it has no data of etcd, or its data disk is missing")
	case etcd.CheckOwn(ctx) == nil:
		found.Quorum = true
		return found, nil
	}
	found.Position.RestoreNumber = now.Hello.Restored.Number()
	found.Position.Term, found.Position.Index, err = etcd.LastEntry()
	return found, err
}
