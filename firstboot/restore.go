//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/backup"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/revision"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// restorePause is between two tries at a datastore that k3s has not taken.
const restorePause = time.Minute

func (n *node) mayRestore() error {
	switch {
	case !n.guarded:
		return errNoStorage
	case n.guest():
		return errGuest
	case n.trial != nil:
		return errOnTrial
	case n.onlyAgent():
		return errOnlyAgent
	}
	return n.checkAddress()
}

// beginRestore makes this machine the only server of the backup's cluster. All that can be refused is, before anything is set aside.
func (n *node) beginRestore(ctx context.Context, r protocol.Restoring, h backup.Header, identity *trust.Identity, dir string) error {
	m, err := n.serverOf(identity)
	if err := cmp.Or(err, n.mayRestore()); err != nil {
		return err
	}
	if identity.Credential().KeyFingerprint() != n.credential().KeyFingerprint() {
		return trust.ErrForeign
	}
	if _, err := r.Restored.Signer(identity.Credential()); err != nil {
		return err
	}
	m.Settings, m.Revoked, m.Restored, m.Restoring = h.Settings, r.Revoked, &r.Restored, true
	m.Trust = protocol.Trust{
		RevokedOperators: union(h.Trust.RevokedOperators, r.RevokedOperators), Handover: cmp.Or(r.Handover, h.Trust.Handover), Rotations: h.Trust.Rotations,
	}
	// An older k3s must not open the datastore, so the node fetches the backup's first.
	own, _ := n.k3s.Binary().Version(ctx) // a card may have none yet
	have, _ := k3srelease.ParseVersion(own)
	if want, err := k3srelease.ParseVersion(h.K3sVersion); err == nil && have.Compare(want) < 0 {
		m.K3sVersion = h.K3sVersion
	}
	files, _ := os.ReadDir(filepath.Join(dir, backup.Revisions)) // absent where `apply` was never run
	for _, f := range files {
		data, err := os.Open(filepath.Join(dir, backup.Revisions, f.Name()))
		if err == nil {
			_ = n.store.Revisions().Put(revision.Digest(f.Name()), data) // one that was half written is not needed
			err = data.Close()
		}
		if err != nil {
			return err
		}
	}

	if n.member != nil {
		if err := n.leave(ctx, "the operator restores a backup here"); err != nil {
			return err
		}
	}
	staged := n.k3s.Scratch("restore")
	for _, step := range []func() error{
		func() error {
			return errors.Join(n.k3s.Aside(n.Now()).Cluster(), n.k3s.Aside(n.Now()).Snapshots(), os.RemoveAll(staged))
		},
		func() error { return atomicfile.Rename(filepath.Join(dir, backup.Datastore), staged) },
		func() error { return n.k3s.Tokens().Save(k3s.Tokens{Token: h.Trust.Token, Agent: h.AgentToken}) },
		func() error { return n.k3s.Tokens().Replace(h.Trust.Token) },
		func() error { return n.clockAtLeast(h.Time) },
		func() error { return n.save(m) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	n.progress = progress{state: protocol.StateStarting, step: "restore"}
	return nil
}

// finishRestore puts the datastore in place, once k3s and its config are there.
func (n *node) finishRestore(ctx context.Context) error {
	h, staged := &n.health, n.k3s.Scratch("restore")
	if !n.member.Restoring {
		return nil
	}
	if h.restoreErr == nil || n.due(h.restoreAt, restorePause) {
		if n.usesEtcd() {
			h.restoreErr = n.k3s.Etcd().Restore(ctx, staged, n.Now())
		} else {
			h.restoreErr = n.k3s.SQLite().Restore(staged)
		}
		if h.restoreAt = n.Now(); h.restoreErr != nil {
			n.Log.Error("the restore has failed", "error", h.restoreErr)
		}
	}
	if h.restoreErr != nil {
		return &reason.Blocked{Code: reason.RestoreFailed}
	}
	if err := n.amend(func(m *state.Member) { m.Restoring = false }); err != nil {
		return err
	}
	n.Log.Info("restored the datastore")
	return os.RemoveAll(staged)
}

// superseded reports whether p shows an operator's word that this server's cluster has been restored without it.
func (n *node) superseded(p protocol.Peer) bool {
	if !n.isServer() || !p.Holder.IsServer() || p.Holder.ClusterID != n.cred.ClusterID || p.Hello.Restored.Number() <= n.member.Restored.Number() {
		return false
	}
	signer, err := p.Hello.Restored.Signer(n.cred)
	return err == nil && !slices.Contains(n.trusted().RevokedOperators, signer.Name)
}
