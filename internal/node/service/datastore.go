//go:build linux

package service

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/backup"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// restorePause is between two tries at a datastore that k3s has not taken.
const restorePause = time.Minute

type Datastore struct {
	*K3s
	restoreFailed  time.Time
	recoveryFailed error
}

// Save describes a backup, and copies SQLite into dir. A snapshot of etcd stops nothing, and is left to the caller.
func (d *Datastore) Save(ctx context.Context, dir string) (backup.Header, error) {
	h, err := d.Prepare(dir)
	if err != nil || h.Etcd {
		return h, err
	}
	return h, d.copySQLite(ctx, dir)
}

// Prepare describes a backup, and makes dir an empty directory for its datastore.
func (d *Datastore) Prepare(dir string) (h backup.Header, _ error) {
	switch {
	// The datastore opens only with the newest token.
	case !d.Token.heard.IsZero():
		return h, errors.New(
			"a new server token has not reached this server; run `prole-image token rotate` to its end first")
	case d.API.Admit() == nil:
		return h, &reason.Blocked{Code: reason.ServerStarting}
	case !d.Files.HasDatastore():
		return h, errors.New(
			"the datastore is an external database; back it up with its own tools, and keep the server token with it")
	}
	revisions := string(d.State.Store.Revisions())
	err := errors.Join(os.RemoveAll(dir), atomicfile.MkdirAll(dir, 0o700), atomicfile.MkdirAll(revisions, 0o700))
	member, tokens := d.State.Member(), d.Files.Tokens().Read()
	h = backup.Header{
		Time: d.Host.Now().UTC().Truncate(time.Second), Node: d.Machine.Name(), K3sVersion: d.Binary.version,
		Etcd: d.Files.Etcd().Exists(), AgentToken: k3s.Password(tokens.Agent), Identity: []byte(member.Identity),
		Settings: member.Settings, Trust: d.State.Trust(),
	}
	h.Trust.Token = k3s.Password(tokens.Token)
	return h, err
}

// copySQLite stops k3s only where SQLite's locks cannot keep the copy whole; containers run on.
// It then starts k3s again itself, since the next pass may be blocked before that step.
func (d *Datastore) copySQLite(ctx context.Context, dir string) error {
	sqlite := d.Files.SQLite()
	err := d.Loop.Await(ctx, "a backup", copyTimeout, func(ctx context.Context) error {
		return sqlite.CopyLive(ctx, dir)
	})
	if !errors.Is(err, k3s.ErrNotShared) {
		return err
	}
	err = d.Unit.stopServer(ctx)
	if err == nil {
		err = d.Loop.Await(ctx, "a backup", copyTimeout, func(context.Context) error { return sqlite.Copy(dir) })
	}
	return errors.Join(err, d.Unit.Start(ctx, false))
}

// FinishRestore puts an accepted datastore in place, once k3s and its config are there.
func (d *Datastore) FinishRestore(ctx context.Context) error {
	if !d.State.Member().Restoring {
		return nil
	}
	if !d.Host.Due(d.restoreFailed, restorePause) {
		return &reason.Blocked{Code: reason.RestoreFailed}
	}
	staged, etcd := d.Files.Scratch(state.RestoreDir), d.State.UsesEtcd()
	if err := d.Loop.Await(ctx, "a restore", copyTimeout, func(ctx context.Context) error {
		if etcd {
			return d.Files.Etcd().Restore(ctx, staged, d.Host.Now())
		}
		return d.Files.SQLite().Restore(staged)
	}); err != nil {
		d.restoreFailed = d.Host.Monotonic()
		d.Host.Log.Error("the restore has failed", "error", err)
		return &reason.Blocked{Code: reason.RestoreFailed}
	}
	if err := d.State.Amend(func(m *state.Member) { m.Restoring = false }); err != nil {
		return err
	}
	d.Host.Log.Info("restored the datastore")
	return os.RemoveAll(staged)
}

// dropLeftovers removes what a backup or a restore has left when it was cut short. None of this process has begun yet.
func (d *Datastore) dropLeftovers() {
	d.Loop.Try("remove leftover copies of the datastore", func() error {
		drop := func(dir string) error { return os.RemoveAll(d.Files.Scratch(dir)) }
		err := errors.Join(drop(state.BackupDir), drop(state.ScheduledDir), drop(state.UploadDir),
			drop(state.ShutdownDir))
		if !d.State.Member().Restoring {
			err = errors.Join(err, drop(state.RestoreDir))
		}
		return err
	})
}
