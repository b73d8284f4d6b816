//go:build linux

package member

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/backup"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/revision"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Restore makes this machine the only server of a backup's cluster. All that can be refused is, before anything is
// set aside. dir holds the backup, unpacked. MayBeFirstServer must have passed.
func (e *Enrolment) Restore(ctx context.Context, r protocol.Restoring, h backup.Header, dir string,
	identity *trust.Identity,
) error {
	record, err := e.serverOf(identity)
	if err != nil {
		return err
	}
	if identity.Credential().KeyFingerprint() != e.State.Credential().KeyFingerprint() {
		return trust.ErrForeign
	}
	if _, err := r.Restored.Signer(identity.Credential()); err != nil {
		return err
	}
	record.Settings, record.Revoked, record.Restored, record.Restoring = h.Settings, r.Revoked, &r.Restored, true
	record.Trust = protocol.Trust{
		RevokedOperators: state.Revoked(h.Trust.RevokedOperators, r.RevokedOperators),
		Handover:         cmp.Or(r.Handover, h.Trust.Handover), Rotations: h.Trust.Rotations,
	}
	// An older k3s must not open the datastore, so the node fetches the backup's first.
	own, _ := e.Files.Binary().Version(ctx) // an image may have none
	have, _ := k3srelease.ParseVersion(own)
	if want, err := k3srelease.ParseVersion(h.K3sVersion); err == nil && have.Compare(want) < 0 {
		record.K3sVersion = h.K3sVersion
	}

	staged, store := e.Files.Scratch(state.RestoreDir), e.State.Store.Revisions()
	takeRevisions := func(context.Context) error { return putAll(store, filepath.Join(dir, backup.Revisions)) }
	for _, step := range []func() error{
		func() error { return e.Loop.Await(ctx, "a restore", time.Hour, takeRevisions) },
		func() error { return e.Leave(ctx, "the operator restores a backup here") },
		func() error {
			aside := e.Files.Aside(e.Host.Now())
			return errors.Join(aside.Cluster(), aside.Snapshots(), os.RemoveAll(staged))
		},
		func() error { return atomicfile.Rename(filepath.Join(dir, backup.Datastore), staged) },
		func() error { return e.Files.Tokens().Save(k3s.Tokens{Token: h.Trust.Token, Agent: h.AgentToken}) },
		func() error { return e.Files.Tokens().Replace(h.Trust.Token) },
		func() error { return e.Clock.AtLeast(h.Time) },
		func() error { return e.State.Save(record) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	e.Loop.BackTo("restore")
	return nil
}

func putAll(store revision.Store, dir string) error {
	files, _ := os.ReadDir(dir) // absent where `apply` was never run
	for _, f := range files {
		data, err := os.Open(filepath.Join(dir, f.Name()))
		if err != nil {
			return err
		}
		_ = store.Put(revision.Digest(f.Name()), data) // one that was half written is not needed
		_ = data.Close()
	}
	return nil
}
