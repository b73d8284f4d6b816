//go:build linux

package firstboot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/shared/backup"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// stalledAfter ends a backup whose operator has gone without a word, and with it the copy on this node.
const stalledAfter = time.Minute

var errTransfer = errors.New("another backup or restore is under way on this node")

func (n *node) serveBackups(s *protocol.Server) {
	protocol.TakeBackup.Handle(s, func(ctx context.Context, by trust.Holder, _ protocol.None, w io.Writer) error {
		if !n.transfer.TryLock() {
			return errTransfer
		}
		defer n.transfer.Unlock()
		n.Log.Warn("an operator takes a backup", "operator", by.Name)
		dir := n.k3s.Scratch("backup")
		defer os.RemoveAll(dir)
		var header backup.Header
		if err := n.obey(ctx, func(ctx context.Context) (err error) {
			header, err = n.saveDatastore(ctx, dir)
			return err
		}); err != nil {
			return err
		}
		// A snapshot stops nothing, so the steps go on meanwhile.
		if header.Etcd {
			if err := n.snapshot(ctx, header, dir); err != nil {
				return err
			}
		}
		protocol.HangUpAfter(w, stalledAfter)
		return backup.Write(w, header, dir, string(n.store.Revisions()))
	})
	protocol.Restore.Handle(s, func(ctx context.Context, by trust.Holder, r protocol.Restoring, content io.Reader) (none protocol.None, _ error) {
		if !n.transfer.TryLock() {
			return none, errTransfer
		}
		defer n.transfer.Unlock()
		if err := n.obey(ctx, func(context.Context) error { return n.mayRestore() }); err != nil {
			return none, err
		}
		dir := n.k3s.Scratch("upload")
		defer os.RemoveAll(dir)
		if err := errors.Join(os.RemoveAll(dir), atomicfile.MkdirAll(dir, 0o700)); err != nil {
			return none, err
		}
		header, identity, err := backup.Read(content, dir)
		if err == nil && r.Handover != nil {
			identity, err = r.Handover.Identity(identity)
		}
		if err != nil {
			return none, fmt.Errorf("read the backup: %w", err)
		}
		n.Log.Warn("an operator restores a backup", "operator", by.Name, "taken", header.Time)
		return none, n.obey(ctx, func(ctx context.Context) error { return n.beginRestore(ctx, r, header, identity, dir) })
	})
}

// saveDatastore describes the backup, and copies SQLite into dir.
func (n *node) saveDatastore(ctx context.Context, dir string) (h backup.Header, err error) {
	if n.health.desk == nil {
		return h, &reason.Blocked{Code: reason.ServerStarting}
	}
	if !n.k3s.HasDatastore() {
		return h, errors.New("the datastore is an external database; back it up with its own tools, and keep the server token with it")
	}
	// The datastore opens only with the newest token.
	if n.usesEtcd() {
		_ = n.refresh(ctx, false) // a backup matters most when the others fail
		if !n.contact.tokenHeard.IsZero() || n.health.desk == nil {
			return h, errors.New("a new server token has not reached this server; run `prole-image token rotate` to its end first")
		}
	}
	if err := errors.Join(os.RemoveAll(dir), atomicfile.MkdirAll(dir, 0o700), atomicfile.MkdirAll(string(n.store.Revisions()), 0o700)); err != nil {
		return h, err
	}
	h = backup.Header{
		Time: n.Now().UTC().Truncate(time.Second), Node: n.name, K3sVersion: n.k3sVersion, Etcd: n.k3s.Etcd().Exists(),
		AgentToken: k3s.Password(n.k3s.Tokens().Read().Agent), Identity: []byte(n.member.Identity), Settings: n.member.Settings, Trust: n.trustFor(n.cred.Holder),
	}
	if h.Etcd {
		return h, nil
	}
	return h, n.copySQLite(ctx, dir)
}

// copySQLite stops k3s for the copy; containers run on.
// It starts k3s again itself, since the next pass may be blocked before that step.
func (n *node) copySQLite(ctx context.Context, dir string) error {
	err := n.stopServer(ctx)
	if err == nil {
		err = n.k3s.SQLite().Copy(dir)
	}
	return errors.Join(err, n.start(ctx))
}

func (n *node) snapshot(ctx context.Context, h backup.Header, dir string) error {
	if err := n.k3s.Etcd().Snapshot(ctx, dir); err != nil {
		return err
	}
	if _, open := n.k3s.Tokens().Rotation(); open || n.password() != k3s.Password(h.Trust.Token) {
		return errors.New("the server token is being changed; run this again when that is done")
	}
	return nil
}

// dropLeftoverCopies removes the datastores that a backup or a restore has left when it was cut short.
func (n *node) dropLeftoverCopies() {
	n.try("remove leftover copies of the datastore", func() error {
		if !n.transfer.TryLock() {
			return errTransfer
		}
		defer n.transfer.Unlock()
		err := errors.Join(os.RemoveAll(n.k3s.Scratch("backup")), os.RemoveAll(n.k3s.Scratch("upload")))
		if !n.member.Restoring {
			err = errors.Join(err, os.RemoveAll(n.k3s.Scratch("restore")))
		}
		return err
	})
}
