//go:build linux

package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/backup"
	"github.com/prole-image/prole-image/internal/shared/backup/seal"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	backupRecordName = "prole-backups"
	backupLookEvery  = 30 * time.Second
	// backupTimeout is also how long a backup may be overdue before it counts as late.
	backupTimeout = time.Hour
	// backupRetry doubles with each failure, up to backupTimeout.
	backupRetry = 5 * time.Minute
)

// backupRecord is how the servers take turns. The one whose swap makes it the Writer takes the next backup.
type backupRecord struct {
	// Count grows with each whole backup. Taken and RestoreNumber are the last one's.
	Count         int       `json:"count,omitempty"`
	Taken         time.Time `json:"taken,omitzero"`
	RestoreNumber int64     `json:"restoreNumber,omitempty"`
	// Writer began a backup at Began, and Writing is true until that has ended.
	Writer  string     `json:"writer,omitempty"`
	Address netip.Addr `json:"address,omitzero"`
	Began   time.Time  `json:"began,omitzero"`
	Writing bool       `json:"writing,omitempty"`
	// Failures counts those since the last that had none.
	Failures int    `json:"failures,omitempty"`
	Failure  string `json:"failure,omitempty"`
}

// Stage puts a copy of the datastore into dir, as for `prole-image backup`. Any goroutine may call it.
type Stage func(ctx context.Context, dir string) (backup.Header, error)

// Backups takes the scheduled ones. It times them from when it saw the record change, so servers whose clocks differ
// keep the same pace. The dates in the record count only at its first look.
type Backups struct {
	*K3s
	record  backupRecord
	version string
	// These are from Monotonic: the last look, the last change of the record, and the last whole backup.
	looked, changed, taken time.Time

	// job is nil unless this server writes. It may hang for ever on a dead share, and then no other is begun.
	job *loop.Job
}

// errNotPruned is the failure of a backup that is whole.
var errNotPruned = errors.New("the backup is whole, but an old one cannot be deleted")

// Advance never waits for a backup. What it cannot do now it tries at its next look.
func (b *Backups) Advance(ctx context.Context, onTrial bool, stage Stage) {
	cfg, server := b.State.Manifest.Backups, b.API.Admit()
	if cfg == nil || server == nil {
		return
	}
	ended, outcome := true, errors.New("it was cut short")
	if b.job != nil {
		ended, outcome = b.job.Result()
	}
	if (b.job == nil || !ended) && !b.Host.Due(b.looked, backupLookEvery) {
		return
	}
	r, err := kube.Load[backupRecord](ctx, server.Client, backupRecordName)
	if err != nil {
		return
	}
	b.see(r)
	own := r.Value.Writing && r.Value.Writer == b.Machine.Name()
	switch {
	// A datastore that comes from a backup has that very backup as unfinished.
	case own && b.job == nil && r.Value.RestoreNumber != server.Restored.Number():
	case own && !ended && b.Host.Due(b.changed, backupTimeout):
		b.finish(ctx, r, fmt.Errorf("%s has not answered within %v", cfg.To, backupTimeout))
		return
	case own && ended:
		b.finish(ctx, r, outcome)
		return
	case !ended:
		return
	}
	b.job = nil
	if !onTrial && b.Loop.Settled() && b.due(ctx, server, cfg.Every) {
		b.begin(ctx, r, server, *cfg, stage)
	}
}

func (b *Backups) see(r *kube.Record[backupRecord]) {
	now := b.Host.Monotonic()
	// A date in the future is from a wrong clock, and must not put the next backup off for as long.
	seenAt := func(date time.Time) time.Time {
		return now.Add(-min(b.Host.Now().Sub(date).Abs(), b.State.Manifest.Backups.Every+backupTimeout))
	}
	switch {
	case b.looked.IsZero() && r.Value.Count == 0:
		b.changed, b.taken = seenAt(r.Value.Began), now
	case b.looked.IsZero():
		b.changed, b.taken = seenAt(r.Value.Began), seenAt(r.Value.Taken)
	case r.Value.Count != b.record.Count:
		b.changed, b.taken = now, now
	case r.Version() != b.version:
		b.changed = now
	}
	if b.looked.IsZero() && r.Value.Writing {
		b.changed = now // no clock takes the turn from a server that is writing
	}
	b.record, b.version, b.looked = r.Value, r.Version(), now
}

func (b *Backups) due(ctx context.Context, server *admit.Server, every time.Duration) bool {
	r, self := b.record, b.Machine.Name()
	switch waited := b.Host.Since(b.changed); {
	case r.Writing && r.Writer != self:
		return waited > backupTimeout+backupRetry || waited >= backupLookEvery && !server.Up(ctx, r.Writer, r.Address)
	case r.Failures > 0 && !r.Writing:
		pause := min(backupRetry<<min(r.Failures-1, 8), backupTimeout, every)
		if r.Writer == self {
			pause += 2 * backupLookEvery // the fault may be this server's own, so the others go first
		}
		return waited >= pause
	}
	return r.Writing || r.Count == 0 || b.Host.Due(b.taken, every)
}

func (b *Backups) begin(ctx context.Context, r *kube.Record[backupRecord], server *admit.Server, cfg config.Backups,
	stage Stage,
) {
	// Whoever tries one backup after another must not find that each restore has deleted the oldest.
	prune := r.Value.RestoreNumber == server.Restored.Number()
	r.Value.Writer, r.Value.Address = b.Machine.Name(), server.Address
	r.Value.Began, r.Value.Writing = b.Host.Now().UTC(), true
	if r.Swap(ctx) != nil {
		return // another server was quicker
	}
	b.see(r)
	w := backupWriter{
		Backups: cfg, host: b.Host, disks: b.Machine.Disks(), store: b.State.Store, stage: stage, prune: prune,
		storage: b.Machine.Storage(), clusterID: server.Identity.ID(),
		scratch: b.Files.Scratch(state.ScheduledDir),
	}
	b.job = b.Loop.Start(ctx, backupTimeout, w.write)
}

func (b *Backups) finish(ctx context.Context, r *kube.Record[backupRecord], outcome error) {
	v := &r.Value
	v.Writing = false
	if outcome == nil || errors.Is(outcome, errNotPruned) {
		v.Count, v.Taken, v.RestoreNumber = v.Count+1, v.Began, b.State.Member().Restored.Number()
		v.Failures, v.Failure = 0, ""
	} else {
		v.Failures++
	}
	if outcome != nil {
		v.Failure = fmt.Sprintf("On %s at %s: %.300v.", v.Writer, v.Began.Format(time.RFC3339), outcome)
		b.Host.Log.Error("the scheduled backup has failed", "error", outcome)
	}
	if r.Swap(ctx) == nil {
		b.see(r)
	}
}

// Findings are for `health`.
func (b *Backups) Findings() []protocol.Finding {
	cfg := b.State.Manifest.Backups
	switch {
	case cfg == nil || !b.State.IsServer():
		return nil
	case b.looked.IsZero():
		return []protocol.Finding{protocol.Unknown(reason.BackupLate, "The record of backups has not been read.")}
	case b.record.Failure != "":
		return []protocol.Finding{protocol.Wrong(reason.BackupFailed, "%s", b.record.Failure)}
	case b.record.Count == 0 && b.Host.Due(b.taken, backupTimeout):
		return []protocol.Finding{protocol.Wrong(reason.BackupLate, "None has been written yet.")}
	case b.Host.Due(b.taken, cfg.Every+min(cfg.Every, backupTimeout)):
		last := b.record.Taken.Format(time.RFC3339)
		return []protocol.Finding{protocol.Wrong(reason.BackupLate, "The last was begun at %s.", last)}
	}
	return nil
}

// backupWriter is the job. It is the only part that touches the directory.
type backupWriter struct {
	config.Backups
	host               host.Host
	disks              host.Storage
	storage            config.Storage
	store              state.Store
	stage              Stage
	clusterID, scratch string
	prune              bool
}

func (w backupWriter) write(ctx context.Context) error {
	to, err := seal.Recipients([]string{w.Recipient})
	if err != nil {
		return err
	}
	mount, err := w.openMount()
	if err != nil {
		return err
	}
	defer mount.Close()
	series := backup.Series{Dir: w.host.Path(w.To), ClusterID: w.clusterID}
	path, err := series.Next(w.host.Now())
	if err != nil {
		return err
	}
	defer os.RemoveAll(w.scratch)
	header, err := backup.Save(path, to, w.clusterID, func(out io.Writer) error {
		header, err := w.stage(ctx, w.scratch)
		if err != nil {
			return err
		}
		return cmp.Or(backup.Write(out, header, w.scratch, string(w.store.Revisions())), ctx.Err())
	})
	if err != nil {
		return err
	}
	w.host.Log.Info("wrote a backup", "file", filepath.Join(w.To, filepath.Base(path)))
	_ = w.store.SaveBackupTime(header.Time) // a full data disk is reported by its own step
	if w.prune {
		if err := series.Prune(w.Keep); err != nil {
			return fmt.Errorf("%w: %w", errNotPruned, err)
		}
	}
	return nil
}

// openMount makes the directory, if its mount is there and no link leads off it. While open, it cannot be unmounted.
func (w backupWriter) openMount() (*os.Root, error) {
	required, ok := w.storage.MountOf(w.To)
	if !ok {
		return nil, fmt.Errorf("%s is on no mount of this server's storage.mounts", w.To)
	}
	mount, err := os.OpenRoot(w.host.Path(required.Path))
	if err != nil {
		return nil, err
	}
	err = w.disks.Guard()
	if err == nil {
		err = mount.MkdirAll(filepath.Join(".", w.To[len(required.Path):]), 0o755)
	}
	if err != nil {
		return nil, errors.Join(err, mount.Close())
	}
	return mount, nil
}
