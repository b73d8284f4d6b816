//go:build linux

package shutdown

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/backup"
)

// snapshotTimeout is short, since a battery may be running down, and the datastore itself stays as it is.
const snapshotTimeout = time.Minute

// A snapshot keeps a backup on a server's data disk, in place of the one before. It works in a directory that the
// next boot clears, so a power cut leaves only the earlier one. While k3s runs it may fail with k3s.ErrNotShared.
type snapshot func(ctx context.Context, k3sStopped bool) error

// planSnapshot runs in the loop, and the result in a job.
func planSnapshot(k *service.K3s) snapshot {
	if !k.State.IsServer() {
		return func(context.Context, bool) error { return nil }
	}
	scratch := k.Files.Scratch(state.ShutdownDir)
	datastore, whole := filepath.Join(scratch, backup.Datastore), filepath.Join(scratch, state.ShutdownSnapshot)
	header, err := k.Datastore.Prepare(datastore)
	if err != nil {
		return func(context.Context, bool) error { return err }
	}
	revisions := string(k.State.Store.Revisions())
	return func(ctx context.Context, k3sStopped bool) (err error) {
		defer os.RemoveAll(scratch)
		switch {
		case header.Etcd:
			err = k.Files.Etcd().Snapshot(ctx, datastore)
		case k3sStopped:
			err = k.Files.SQLite().Copy(datastore)
		default:
			err = k.Files.SQLite().CopyLive(ctx, datastore)
		}
		if err != nil {
			return err
		}
		f, err := atomicfile.Create(whole, 0o600)
		if err != nil {
			return err
		}
		defer f.Discard()
		if err := backup.Write(f, header, datastore, revisions); err != nil {
			return err
		}
		if err := f.Commit(); err != nil {
			return err
		}
		return atomicfile.Rename(whole, k.Files.Scratch(state.ShutdownSnapshot))
	}
}

// take leaves one behind that takes too long, since a write to a slow disk cannot be interrupted.
func (s snapshot) take(ctx context.Context, k3sStopped bool) (err error) {
	ctx, cancel := context.WithTimeout(ctx, snapshotTimeout)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- s(ctx, k3sStopped) }()
	select {
	case err = <-done:
	case <-ctx.Done():
		err = fmt.Errorf("it takes more than %v", snapshotTimeout)
	}
	if err != nil {
		return fmt.Errorf("no snapshot was taken: %w", err)
	}
	return nil
}
