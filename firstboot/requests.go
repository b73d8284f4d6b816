//go:build linux

package firstboot

import (
	"context"
	"errors"

	"github.com/prole-image/prole-image/internal/node/api"
	"github.com/prole-image/prole-image/internal/node/apply"
	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/shutdown"
	"github.com/prole-image/prole-image/internal/node/system"
	"github.com/prole-image/prole-image/internal/shared/backup"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/revision"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// requests is the api.Node. Its methods run in the goroutines of handlers, so they reach state only through the queue.
type requests struct{ n *node }

func (r requests) enqueue(ctx context.Context, f loop.Func) error { return r.n.Loop.Enqueue(ctx, f) }

func (r requests) Snapshot() *api.Snapshot { return r.n.snapshot.Load() }

func (r requests) Health(ctx context.Context) protocol.Health { return r.n.monitor.Health(ctx) }

func (r requests) System() protocol.System {
	return system.Describe(r.n.Host, r.Snapshot().Status.Interface)
}

func (r requests) Identify() protocol.Identified {
	return r.n.reporter.Identify(r.Snapshot().Status.Name)
}

func (r requests) Drain(ctx context.Context) error {
	return service.DrainIfRunning(ctx, r.n.Host, r.Snapshot().Status.Role, "")
}

func (r requests) Reboot(ctx context.Context) error {
	// It would come back with no memory of that, and be running when the power fails.
	if shutdown.Begun(r.n.Host) {
		return errors.New("the machine is powering off")
	}
	r.n.Loop.Reboot(ctx)
	return nil
}

func (r requests) StopK3s(ctx context.Context) error    { return r.enqueue(ctx, r.n.Unit.StopByHand) }
func (r requests) MayRestore(ctx context.Context) error { return r.enqueue(ctx, r.n.mayRestore) }

func (r requests) PowerOff(ctx context.Context) (protocol.ShutdownProgress, error) {
	return r.n.shutdown.PowerOff(ctx, r.Snapshot().Status.Role)
}

func (r requests) LeadShutdown(ctx context.Context, by string, asked protocol.ClusterShutdown, say func(string)) error {
	return r.n.shutdown.Lead(ctx, shutdown.Request{ClusterShutdown: asked, By: by, API: r.Snapshot().Admit, Say: say})
}

func (r requests) FollowShutdown(stage protocol.ShutdownStage) protocol.ShutdownProgress {
	return r.n.shutdown.Follow(stage)
}

func (r requests) Leave(ctx context.Context, why string) error {
	return r.enqueue(ctx, func(ctx context.Context) error { return r.n.member.Leave(ctx, why) })
}

func (r requests) InitCluster(ctx context.Context, request protocol.InitRequest) error {
	return r.enqueue(ctx, func(ctx context.Context) error { return r.n.member.Enrolment.InitAgain(ctx, request) })
}

func (r requests) Install(ctx context.Context, claim protocol.Claim) error {
	return r.enqueue(ctx,
		r.n.updates.NotDuring(func(ctx context.Context) error { return r.n.disks.install(ctx, claim) }))
}

func (r requests) UpdateOS(ctx context.Context, u protocol.Update, operator string,
) (result protocol.UpdateResult, err error) {
	err = r.enqueue(ctx, func(ctx context.Context) (err error) {
		result, err = r.n.updates.Ask(ctx, u, operator)
		return err
	})
	return result, err
}

func (r requests) MoveData(ctx context.Context, claim protocol.Claim) (moved protocol.Moved, err error) {
	err = r.enqueue(ctx, r.n.updates.NotDuring(func(ctx context.Context) (err error) {
		moved, err = r.n.disks.replace(ctx, claim)
		return err
	}))
	return moved, err
}

func (r requests) Preview(ctx context.Context, digest revision.Digest) (preview protocol.Preview, err error) {
	err = r.enqueue(ctx, func(ctx context.Context) (err error) {
		preview, err = r.n.revisions.Preview(ctx, digest)
		return err
	})
	return preview, err
}

func (r requests) Try(ctx context.Context, a protocol.Applying, operator string) error {
	return r.enqueue(ctx,
		r.n.updates.NotDuring(func(ctx context.Context) error { return r.n.revisions.Try(ctx, a, operator) }))
}

func (r requests) Confirm(ctx context.Context, number int) error {
	return r.enqueue(ctx, func(ctx context.Context) error { return r.n.revisions.Confirm(ctx, number) })
}

func (r requests) RevokeOperator(ctx context.Context, name string) error {
	return r.enqueue(ctx, func(ctx context.Context) error {
		return errors.Join(r.n.State.Revoke(name), r.n.API.EndAccess(ctx))
	})
}

func (r requests) ReplaceKey(ctx context.Context, h *trust.Handover) error {
	return r.enqueue(ctx, func(ctx context.Context) error { return r.n.member.Contact.ReplaceKey(ctx, h) })
}

func (r requests) RotateToken(ctx context.Context) error {
	return r.enqueue(ctx, func(ctx context.Context) error {
		if r.n.State.UsesEtcd() {
			_ = r.n.member.Contact.Refresh(ctx, true) // to take a token that it has missed; Rotate checks
		}
		return r.n.Token.Rotate(ctx)
	})
}

func (r requests) Refresh(ctx context.Context, byOperator bool) error {
	return r.enqueue(ctx, func(ctx context.Context) error { return r.n.member.Contact.Refresh(ctx, byOperator) })
}

func (r requests) SaveDatastore(ctx context.Context, dir string) (h backup.Header, err error) {
	err = r.enqueue(ctx, func(ctx context.Context) (err error) {
		if r.n.State.UsesEtcd() && r.n.API.Admit() != nil {
			// To learn of a newer token. A backup matters most when the others fail.
			_ = r.n.member.Contact.Refresh(ctx, false)
		}
		h, err = r.n.Datastore.Save(ctx, dir)
		return err
	})
	return h, err
}

// backUp is a step. Its job asks for the datastore as a handler does.
func (n *node) backUp(ctx context.Context) error {
	n.Backups.Advance(ctx, n.revisions.OnTrial(), func(ctx context.Context, dir string) (backup.Header, error) {
		return api.StageBackup(ctx, requests{n}, n.Files, dir)
	})
	return nil
}

func (r requests) Restore(ctx context.Context, request protocol.Restoring, h backup.Header, dir string,
	identity *trust.Identity,
) error {
	return r.enqueue(ctx, func(ctx context.Context) error {
		if err := r.n.mayRestore(ctx); err != nil {
			return err
		}
		return r.n.member.Enrolment.Restore(ctx, request, h, dir, identity)
	})
}

func (r requests) Recover(ctx context.Context, request protocol.Recovery) error {
	return r.enqueue(ctx, func(ctx context.Context) error {
		if err := r.n.mayRestore(ctx); err != nil {
			return err
		}
		return r.n.Datastore.BeginRecovery(ctx, request)
	})
}

func (n *node) mayRestore(ctx context.Context) error {
	if n.revisions.OnTrial() {
		return apply.ErrOnTrial
	}
	return n.member.Enrolment.MayBeFirstServer(ctx)
}
