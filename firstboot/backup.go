//go:build linux

package firstboot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/prole-image/prole-image/internal/atomicfile"
	"github.com/prole-image/prole-image/internal/backup"
	"github.com/prole-image/prole-image/internal/firstboot/k3s"
	"github.com/prole-image/prole-image/internal/protocol"
	"github.com/prole-image/prole-image/internal/reason"
	"github.com/prole-image/prole-image/internal/trust"
)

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

// saveDatastore puts a consistent copy into dir. SQLite's is made while k3s is stopped; containers run on.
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
		Time: n.Now().UTC().Truncate(time.Second), Node: n.name, K3sVersion: n.k3sVersion, Etcd: n.k3s.HasEtcd(),
		AgentToken: k3s.Password(n.k3s.Tokens().Agent), Identity: []byte(n.member.Identity), Settings: n.member.Settings, Trust: n.trustFor(n.cred.Holder),
	}
	if h.Etcd {
		return h, n.k3s.Snapshot(ctx, dir)
	}
	if err := n.stopServer(ctx); err != nil {
		return h, err
	}
	return h, n.k3s.CopySQLite(dir)
}
