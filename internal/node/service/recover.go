//go:build linux

package service

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/uplink"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// BeginRecovery records the operator's request, which the steps carry out from then on, also after a power cut.
func (d *Datastore) BeginRecovery(ctx context.Context, r protocol.Recovery) error {
	switch member := d.State.Member(); {
	case !d.State.UsesEtcd() || !d.Files.Etcd().Exists() || member.Initialising || !member.Leaving.IsZero():
		return errors.New("this machine has no etcd to recover")
	case member.Restoring, member.Recovering != nil:
		return errors.New("a restore or a recovery is under way on this node")
	case r.Restored.RestoreNumber <= member.Restored.Number():
		return errors.New("the cluster has been restored or recovered meanwhile")
	case d.Files.Etcd().CheckOwn(ctx) == nil:
		return errors.New("etcd has a quorum again")
	}
	if _, err := r.Restored.Signer(d.State.Credential(), d.Machine.ClusterID()); err != nil {
		return err
	}
	if err := d.State.Amend(func(m *state.Member) { m.Recovering = &r }); err != nil {
		return err
	}
	d.recoveryFailed = nil
	d.Loop.BackTo("recover")
	return nil
}

// Recover ends a recovery, one way or the other. The other servers set their datastores aside as soon as they hear
// the restore number, so it is shown only once k3s has made the reset. A failure leaves all as it was.
func (d *Datastore) Recover(ctx context.Context) error {
	r, address, peers := *d.State.Member().Recovering, d.Uplink.Address(), d.Uplink.Peers()
	etcd, aside := d.Files.Etcd(), d.Files.Aside(time.Unix(r.Restored.RestoreNumber, 0))
	if err := d.Unit.Stop(ctx, d.Unit.Name()); err != nil {
		return err
	}
	failed := d.Loop.Await(ctx, "a recovery", copyTimeout, func(ctx context.Context) error {
		if err := othersAreBehind(ctx, peers, r.Position); err != nil {
			return err
		}
		return etcd.Recover(ctx, aside)
	})
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if failed != nil {
		d.Host.Log.Error("the recovery has failed", "error", failed)
		if err := etcd.UndoRecover(aside); err != nil {
			return errors.Join(failed, err)
		}
	}
	if err := d.State.Amend(func(m *state.Member) {
		m.Recovering = nil
		if failed == nil {
			m.Restored, m.Rejoining, m.URL, m.Address = &r.Restored, r.Rejoining, "", address
		}
	}); err != nil {
		return err
	}
	d.recoveryFailed = failed
	if failed == nil {
		d.Host.Log.Warn("this server is now the only member of etcd", "before", aside.Dir())
	}
	d.Health.StartAfresh()
	return &reason.Blocked{Code: reason.K3sStarting}
}

// forgetFailedRecovery is for a k3s that works again.
func (d *Datastore) forgetFailedRecovery() { d.recoveryFailed = nil }

// othersAreBehind asks again what the operator has asked, since a power cut may have held the recovery up for days.
func othersAreBehind(ctx context.Context, peers uplink.Peers, own protocol.Position) error {
	self := peers.Credential
	for p := range peers.Servers(ctx) {
		if !p.Holder.IsServer() || p.Holder.ClusterID != self.ClusterID || p.Holder.KeyID == self.KeyID {
			continue
		}
		theirs, _ := protocol.InspectEtcd.Call(ctx, self, p, protocol.None{}) // the operator may go on without one
		switch {
		case p.Hello.Serving, theirs.Quorum:
			return fmt.Errorf("%s has a quorum", p.Holder.Name)
		case theirs.Recovering:
			return fmt.Errorf("%s is being recovered", p.Holder.Name)
		case theirs.Position.Compare(own) > 0:
			return fmt.Errorf("%s has newer data", p.Holder.Name)
		}
	}
	return ctx.Err()
}
