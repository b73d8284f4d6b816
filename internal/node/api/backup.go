//go:build linux

package api

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/backup"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// stalledAfter ends a backup whose operator has gone silent, and with it the copy on this node.
const stalledAfter = time.Minute

var errTransfer = errors.New("another backup or restore is under way on this node")

func (s handlers) serveBackups() {
	var transfer sync.Mutex
	protocol.TakeBackup.Handle(s.Server, func(ctx context.Context, by caller, _ none, w io.Writer) error {
		if !transfer.TryLock() {
			return errTransfer
		}
		defer transfer.Unlock()
		s.host.Log.Warn("an operator takes a backup", "operator", by.Name)
		return s.takeBackup(ctx, w)
	})
	protocol.Restore.Handle(s.Server,
		func(ctx context.Context, by caller, r protocol.Restoring, content io.Reader) (none, error) {
			if !transfer.TryLock() {
				return none{}, errTransfer
			}
			defer transfer.Unlock()
			return none{}, s.restore(ctx, by, r, content)
		})
}

func (s handlers) takeBackup(ctx context.Context, w io.Writer) error {
	dir := s.files.Scratch(state.BackupDir)
	defer os.RemoveAll(dir)
	header, err := StageBackup(ctx, s.node, s.files, dir)
	if err != nil {
		return err
	}
	protocol.HangUpAfter(w, stalledAfter)
	if err := backup.Write(w, header, dir, string(s.revisions)); err != nil {
		return err
	}
	if err := state.At(s.host.Root).SaveBackupTime(header.Time); err != nil {
		s.host.Log.Warn("cannot record the time of the backup", "error", err) // the backup is whole
	}
	return nil
}

// StageBackup puts a copy of the datastore into dir.
func StageBackup(ctx context.Context, node Node, files k3s.Install, dir string) (backup.Header, error) {
	header, err := node.SaveDatastore(ctx, dir)
	if err != nil || !header.Etcd {
		return header, err
	}
	// A snapshot stops nothing, so the steps go on meanwhile.
	if err := files.Etcd().Snapshot(ctx, dir); err != nil {
		return header, err
	}
	// Another server may have changed the token, and not told this one yet.
	other, err := files.Etcd().SealedWithOther(ctx, header.Trust.Token)
	if err != nil {
		return header, fmt.Errorf("ask etcd about the server token: %w", err)
	}
	tokens := files.Tokens()
	if _, open := tokens.Rotation(); other || open || tokens.Password() != header.Trust.Token {
		return header, errors.New("the server token is being changed; run this again when that is done")
	}
	return header, nil
}

func (s handlers) restore(ctx context.Context, by caller, r protocol.Restoring, content io.Reader) error {
	if err := s.node.MayRestore(ctx); err != nil {
		return err
	}
	dir := s.files.Scratch(state.UploadDir)
	defer os.RemoveAll(dir)
	if err := errors.Join(os.RemoveAll(dir), atomicfile.MkdirAll(dir, 0o700)); err != nil {
		return err
	}
	header, identity, err := backup.Read(content, dir)
	if err == nil && r.Handover != nil {
		identity, err = r.Handover.Identity(identity)
	}
	if err != nil {
		return fmt.Errorf("read the backup: %w", err)
	}
	s.host.Log.Warn("an operator restores a backup", "operator", by.Name, "taken", header.Time)
	return s.node.Restore(ctx, r, header, dir, identity)
}
