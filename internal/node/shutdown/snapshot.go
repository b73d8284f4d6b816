//go:build linux

package shutdown

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/backup"
)

// snapshotTimeout is short, since a battery may be running down, and the datastore itself stays as it is.
const snapshotTimeout = time.Minute

// A snapshot is a backup that stays on the server's data disk, in place of the one before. A nil one saves nothing.
type snapshot struct {
	files     k3s.Install
	header    backup.Header
	revisions string
}

func noSnapshot(cause error) error { return fmt.Errorf("no snapshot was taken: %w", cause) }

func datastoreDir(files k3s.Install) string {
	return filepath.Join(files.Scratch(state.ShutdownDir), backup.Datastore)
}

// prepareSnapshot runs in the loop, while k3s is still up.
func prepareSnapshot(k *service.K3s) (s *snapshot, _ error) {
	if !k.State.IsServer() {
		return s, nil
	}
	header, err := k.Datastore.Prepare(datastoreDir(k.Files))
	if err != nil {
		return nil, noSnapshot(err)
	}
	return &snapshot{files: k.Files, header: header, revisions: string(k.State.Store.Revisions())}, nil
}

// ofEtcd needs k3s to run.
func (s *snapshot) ofEtcd(ctx context.Context) error {
	if s == nil || !s.header.Etcd {
		return nil
	}
	return s.keep(ctx, s.files.Etcd().Snapshot)
}

// ofSQLite needs it to be stopped.
func (s *snapshot) ofSQLite(ctx context.Context) error {
	if s == nil || s.header.Etcd {
		return nil
	}
	return s.keep(ctx, func(_ context.Context, dir string) error { return s.files.SQLite().Copy(dir) })
}

// keep leaves behind a copy that takes too long, since one on a slow disk cannot be interrupted.
func (s *snapshot) keep(ctx context.Context, copyTo func(ctx context.Context, dir string) error) (err error) {
	ctx, cancel := context.WithTimeout(ctx, snapshotTimeout)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- s.write(ctx, copyTo) }()
	select {
	case err = <-done:
	case <-ctx.Done():
		err = fmt.Errorf("it takes more than %v", snapshotTimeout)
	}
	if err != nil {
		return noSnapshot(err)
	}
	return nil
}

// write works in a directory that the next boot clears, so a power cut leaves only the earlier snapshot.
func (s *snapshot) write(ctx context.Context, copyTo func(ctx context.Context, dir string) error) error {
	scratch, datastore := s.files.Scratch(state.ShutdownDir), datastoreDir(s.files)
	defer os.RemoveAll(scratch)
	if err := copyTo(ctx, datastore); err != nil {
		return err
	}
	whole := filepath.Join(scratch, state.ShutdownSnapshot)
	f, err := atomicfile.Create(whole, 0o600)
	if err != nil {
		return err
	}
	defer f.Discard()
	if err := backup.Write(f, s.header, datastore, s.revisions); err != nil {
		return err
	}
	if err := f.Commit(); err != nil {
		return err
	}
	return atomicfile.Rename(whole, s.files.Scratch(state.ShutdownSnapshot))
}
