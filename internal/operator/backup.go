package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/backup"
	"github.com/prole-image/prole-image/internal/shared/backup/seal"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Backup writes a server's backup to path, encrypted. The file appears only once it has been read back whole.
func (o *Operator) Backup(ctx context.Context, server protocol.Peer, path string, to seal.Lock) (backup.Header, error) {
	return o.BackupBy(ctx, protocol.TakeBackup, server, path, to)
}

// BackupBy is Backup with the call that yields it.
func (o *Operator) BackupBy(ctx context.Context, call protocol.Stream[protocol.None], server protocol.Peer, path string,
	to seal.Lock,
) (backup.Header, error) {
	return backup.Save(path, to, server.Holder.ClusterID, func(w io.Writer) error {
		err := o.transfer(ctx, server, func(ctx context.Context, watched func(io.Reader) io.Reader) error {
			content, err := call.Open(ctx, o.Credential, server, protocol.None{})
			if err != nil {
				return err
			}
			_, err = io.Copy(w, watched(content))
			return errors.Join(err, content.Close())
		})
		if err != nil {
			return fmt.Errorf("take a backup on %s: %w", server.Holder.Name, err)
		}
		return nil
	})
}

// BackupTo is BackupBy for a stream, which gets nothing of a backup that has not been read back whole.
func (o *Operator) BackupTo(ctx context.Context, call protocol.Stream[protocol.None], server protocol.Peer, w io.Writer,
	to seal.Lock,
) (backup.Header, error) {
	dir, err := os.MkdirTemp("", "prole-backup")
	if err != nil {
		return backup.Header{}, err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "backup.age")
	header, err := o.BackupBy(ctx, call, server, path, to)
	if err != nil {
		return header, err
	}
	f, err := os.Open(path)
	if err != nil {
		return header, err
	}
	defer f.Close()
	_ = os.RemoveAll(dir) // a closed pipe ends the program at once; Windows leaves it to the deferred call
	_, err = io.Copy(w, f)
	return header, err
}

// Saved is a backup that has been read to its end.
type Saved struct {
	backup.Header
	identity *trust.Identity
	path     string
	key      seal.Key
}

// ReadBackup decrypts and checks all of a file, and keeps none of its datastore.
func ReadBackup(path string, key seal.Key) (s Saved, err error) {
	s = Saved{path: path, key: key}
	s.Header, s.identity, err = backup.ReadFile(path, key)
	s.Node, s.K3sVersion = text.Printable(s.Node), text.Printable(s.K3sVersion)
	return s, err
}

// ClusterID is that of the cluster that was saved.
func (s Saved) ClusterID() string { return s.identity.ID() }

// Restoration is a restore as it is put to the operator.
type Restoration struct {
	Target protocol.Peer
	// Servers are the cluster's others that answer. They will set their datastores aside, and join anew.
	Servers []string
	saved   Saved
	request protocol.Restoring
}

// PlanRestore changes nothing.
func (o *Operator) PlanRestore(ctx context.Context, saved Saved, node string) (r Restoration, err error) {
	id, under := saved.ClusterID(), saved.identity.Credential()
	if pinned := o.Lock.ClusterID; pinned != "" && pinned != id {
		return r, hint.With(fmt.Errorf("the backup is of cluster %.12s, and %s names %.12s", id, lock.FileName, pinned),
			"take a backup of that cluster; or, if it is given up, delete cluster-id from %s and flash its machines",
			lock.FileName)
	}
	r.saved, r.request.RevokedOperators, r.request.Revoked = saved, o.Lock.RevokedOperators(), o.Lock.Generation-1
	switch {
	// Whoever had the old key could have made that identity, so only the lock can confirm it.
	case o.Credential.Follows(under) && o.Lock.ClusterID == id:
		if err := o.Project.NeedKey(); err != nil {
			return r, fmt.Errorf("the backup is from before the cluster key was replaced: %w", err)
		}
		r.request.Handover, err = o.Project.Key.Handover(under.Public(), under.Replaces, o.Lock.Generation)
		if err != nil {
			return r, err
		}
	case under.KeyFingerprint() != o.Credential.KeyFingerprint():
		return r, hint.With(errors.New("the backup is of a cluster with another key"), "name its config with --config")
	}
	var peers []protocol.Peer
	r.Target, peers, err = o.find(ctx, node, wholeRound)
	for _, p := range peers {
		if p.Holder.IsServer() && p.Holder.ClusterID == id && p.Holder.KeyID != r.Target.Holder.KeyID {
			r.Servers = append(r.Servers, p.Holder.Name)
		}
	}
	r.request.Restored = o.signRestored(id, peers)
	return r, err
}

// signRestored takes a restore number above that of every server, whether it answers or not.
func (o *Operator) signRestored(clusterID string, peers []protocol.Peer) protocol.Restored {
	number := time.Now().Unix()
	for _, p := range peers {
		if p.Holder.IsServer() && p.Holder.ClusterID == clusterID {
			number = max(number, p.Hello.Restored.Number()+1)
		}
	}
	return protocol.SignRestored(o.Credential, clusterID, number)
}

// Restore sends the backup, and returns once the machine has accepted it.
func (o *Operator) Restore(ctx context.Context, r Restoration) error {
	content, err := r.saved.key.Open(r.saved.path)
	if err != nil {
		return err
	}
	defer content.Close()
	// A new machine may have started a cluster while the operator was asked.
	target, status, err := o.findAgain(ctx, r.Target)
	if err == nil && target.Hello.ID != r.Target.Hello.ID {
		err = fmt.Errorf("another machine now answers as %s", status.Name)
	}
	if err != nil {
		return err
	}
	return o.transfer(ctx, target, func(ctx context.Context, watched func(io.Reader) io.Reader) error {
		_, err := protocol.Restore.Send(ctx, o.Credential, target, r.request, watched(content))
		return err
	})
}

// AwaitRestored waits until the machine serves the restored cluster.
func (o *Operator) AwaitRestored(ctx context.Context, r Restoration, timeout time.Duration) error {
	return o.awaitRestored(ctx, r.Target, r.request.Restored, timeout, reason.RestoreFailed, reason.K3sVersion)
}

// awaitRestored ends early if the machine reports one of the failures.
func (o *Operator) awaitRestored(ctx context.Context, target protocol.Peer, want protocol.Restored,
	timeout time.Duration, failures ...reason.Code) error {
	var failed error
	err := until(ctx, timeout, func(ctx context.Context) error {
		p, s, err := o.findAgain(ctx, target)
		problems := s.Problems()
		i := slices.IndexFunc(problems, func(p protocol.Problem) bool { return slices.Contains(failures, p.Code) })
		switch {
		case err != nil:
			return err
		case i >= 0:
			failed = hint.With(errors.New(problems[i].Message), "%s", problems[i].Next)
		case s.State != protocol.StateJoined || p.Hello.Restored.Number() != want.RestoreNumber:
			return hint.With(notJoined(s), "it goes on by itself; follow it with `prole-image status --watch`")
		default:
			_, _ = o.Reach(ctx, p.Addr.Addr().String()) // later searches then know to wait for this server
		}
		return nil
	})
	return cmp.Or(failed, err)
}

const (
	// transferTimeout bounds the way of a datastore to or from a node.
	transferTimeout = 2 * time.Hour
	// silenceLimit is how long a machine may neither move data nor answer a greeting.
	silenceLimit = 10 * time.Second
)

// transfer runs f, and ends it when p falls silent. A machine that loses its power closes no connection, and TCP takes
// minutes to notice. f reads its data through watched, so that a link too busy for greetings counts as alive.
func (o *Operator) transfer(ctx context.Context, p protocol.Peer,
	f func(ctx context.Context, watched func(io.Reader) io.Reader) error) error {
	ctx, stop := context.WithTimeout(ctx, transferTimeout)
	defer stop()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silent := hint.With(fmt.Errorf("it has not answered for %v", silenceLimit),
		"check its power and its cable, and run this again")
	timer := time.AfterFunc(silenceLimit, func() { cancel(silent) })
	defer timer.Stop()
	go wait.UntilWithContext(ctx, func(ctx context.Context) {
		if _, err := protocol.Greet(ctx, o.Network, o.Credential, p.Addr); err == nil {
			timer.Reset(silenceLimit)
		}
	}, time.Second)
	err := f(ctx, func(r io.Reader) io.Reader { return io.TeeReader(r, timerReset{timer}) })
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

type timerReset struct{ *time.Timer }

func (t timerReset) Write(p []byte) (int, error) {
	t.Reset(silenceLimit)
	return len(p), nil
}
