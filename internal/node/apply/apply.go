//go:build linux

// Package apply takes the node to a revision of the config: it plans the change, tries it, and confirms or undoes it.
package apply

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/node/member"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/system"
	"github.com/prole-image/prole-image/internal/node/trial"
	"github.com/prole-image/prole-image/internal/node/uplink"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

// planTimeout is for reading or writing the files of a revision on a slow SD card, and for finding its mounts.
const planTimeout = 30 * time.Minute

// ErrOnTrial refuses what must wait for the end of a trial.
var ErrOnTrial = errors.New(
	"an earlier change is still on trial on this node; it is confirmed or undone within its deadline")

// Revisions is the change that is on trial, and the one that is wanted.
type Revisions struct {
	*service.K3s
	setup   *system.Setup
	contact *member.Contact

	// trial is nil unless a change is on trial, or its outcome is not yet recorded.
	trial *trial.Journal
	// passedAt is when a pass first came to its end with all of that change in force.
	passedAt time.Time
	program  ownProgram
	// pruned is what the cluster's revision was at the last prune.
	pruned protocol.RevisionRef
	// incomplete is true if the revision that the node has taken names files for it that it has yet to fetch.
	incomplete bool
	// behind is why the node could not take the cluster's revision when it last tried.
	behind error
	tried  time.Time
	// download is nil unless one is under way.
	download *loop.Job
}

// New reads the journal of a trial, so that the first status shows it.
func New(m *member.Member, setup *system.Setup) *Revisions {
	journal, _ := trial.At(m.Host.Root).Read() // Resume reports a failure
	return &Revisions{K3s: m.K3s, setup: setup, contact: m.Contact, trial: journal}
}

// Forget is for a node that has left its cluster.
func (r *Revisions) Forget() { r.behind, r.tried, r.download = nil, time.Time{}, nil }

// OnTrial is true until the outcome of a change is recorded.
func (r *Revisions) OnTrial() bool { return r.trial != nil }

// Status is nil unless a change is on trial, or the program that it brought has yet to plan it again.
func (r *Revisions) Status() *protocol.Trial {
	switch j, record := r.trial, r.State.Member(); {
	case j != nil:
		return &protocol.Trial{Number: j.Number, Healthy: r.healthy(), Unattended: j.Unattended}
	case record.Replan:
		return &protocol.Trial{Number: record.Applied.Number, Unattended: true}
	}
	return nil
}

// ReleaseLock ends the lock on this server's stop, unless a change may still be undone under it.
func (r *Revisions) ReleaseLock(ctx context.Context) error {
	r.Lock.Release(ctx, r.Status() != nil)
	return nil
}

// Warning says why the node does not have the cluster's revision.
func (r *Revisions) Warning() error {
	if undone := r.State.Member().Undone; undone != nil {
		return reason.ChangeUndone.Errorf("It was revision %d: %s.", undone.Number, undone.Why)
	}
	return service.Warning(reason.ConfigBehind, r.behind)
}

// Configure writes k3s's config. A change that is on trial has its own settings for all servers to share.
func (r *Revisions) Configure(ctx context.Context) error {
	if r.trial.Open() && r.trial.Settings.Servers > 0 {
		return r.Config.Write(ctx, r.trial.Settings.K3s)
	}
	return r.Config.Write(ctx, r.State.Member().Settings.K3s)
}

// Preview changes nothing.
func (r *Revisions) Preview(ctx context.Context, digest revision.Digest) (protocol.Preview, error) {
	c, err := r.planSigned(ctx, digest)
	if err == nil && len(c.Lacks) == 0 {
		c.Built, err = built(r.Host, r.State.Manifest)
	}
	return c.Preview, err
}

// Try puts a revision on trial for an operator, who is to confirm it.
func (r *Revisions) Try(ctx context.Context, a protocol.Applying, operator string) error {
	c, err := r.planSigned(ctx, a.Digest)
	if err != nil {
		return err
	}
	r.Host.Log.Info("an operator applies a revision", "operator", operator, "number", c.journal.Number)
	c.journal.Timeout = a.Timeout
	return r.try(ctx, c)
}

// planSigned plans a revision that the node has not taken before. The result may only say which files it lacks.
func (r *Revisions) planSigned(ctx context.Context, digest revision.Digest) (c change, err error) {
	store := r.State.Store.Revisions()
	switch {
	case !r.State.Enrolled() || !r.State.Ready():
		return c, errors.New("this machine is not a member whose storage is ready")
	case r.OnTrial():
		return c, ErrOnTrial
	case len(store.Lacks(digest)) > 0:
		c.Lacks = []revision.Digest{digest}
		return c, nil
	}
	rev, signer, err := store.Verify(digest, r.State.Credential())
	switch {
	case err != nil:
		return c, err
	case slices.Contains(r.State.Trust().RevokedOperators, signer.Name):
		return c, fmt.Errorf("revision %d is signed by %s, who has been revoked", rev.Number, signer.Name)
	case rev.AgentsOnly && r.State.IsServer():
		return c, fmt.Errorf("this form of revision %d is for agents", rev.Number)
	}
	return r.plan(ctx, digest, rev)
}

func (r *Revisions) plan(ctx context.Context, digest revision.Digest, rev revision.Revision) (c change, err error) {
	if err := r.skipOwnProgram(ctx, &rev); err != nil {
		return c, err
	}
	c, err = planner{r.K3s}.plan(ctx, digest, rev)
	if err != nil || len(c.Lacks) > 0 {
		return c, err
	}
	c.Kind, err = r.kindOf(c, rev)
	c.journal.Quiet = r.quiet(c)
	return c, err
}

const (
	retryEvery      = time.Minute
	downloadTimeout = time.Hour
)

// Resume ends a trial that has its outcome, and gives a boot disk that is older than the data disk what that has.
func (r *Revisions) Resume(ctx context.Context) (err error) {
	r.trial, err = trial.At(r.Host.Root).Read()
	if err == nil && r.trial != nil && !r.trial.Open() {
		err = r.finish(ctx)
	}
	r.State.BootDisk.Note("end the trial of a change", err)
	onTrial := r.trial != nil || err != nil
	if err := r.State.UpdateBootDisk(); err != nil || onTrial || !r.State.Enrolled() {
		return err
	}
	if own := r.State.Manifest; r.State.IsServer() && (own.AgentsOnly || own.Role == config.RoleAgent) {
		// The boot disk is as new as no revision of the servers', so the node takes the last one again.
		r.Loop.Try("take a server's settings", func() error {
			r.State.ForgetRevision()
			r.behind = errors.New("this server's boot disk has only an agent's settings")
			return nil
		})
	}
	// A power cut may have come between the end of a change and the deletion of what it replaced.
	r.Loop.Try("delete old settings", func() error { return os.RemoveAll(r.Host.Path(paths.TrialDir)) })
	m := r.State.Member()
	undone := m.Undone != nil && m.Undone.Number == m.Applied.Number
	if !m.Replan && (m.Applied.Number <= r.State.Revision() || undone) {
		return nil
	}
	return r.Loop.Once(fmt.Sprint("take again ", m.Applied, m.Replan), func() error {
		r.behind = r.takeAgain(ctx, m.Applied.Digest)
		if r.behind == nil || ctx.Err() != nil {
			return ctx.Err()
		}
		// The node runs on with what its boot disk has, rather than not at all.
		return r.State.Amend(func(m *state.Member) { m.Replan = false })
	})
}

func (r *Revisions) takeAgain(ctx context.Context, digest revision.Digest) error {
	rev, err := r.State.Store.Revisions().Read(digest)
	if err != nil {
		return err
	}
	c, err := r.plan(ctx, digest, rev)
	if err != nil {
		return err
	}
	r.incomplete = len(c.Lacks) > 0
	c.Cluster = nil // the data disk has that already
	return r.tryAlone(ctx, c)
}

// prune deletes the files that the node has no more use for; an undo has its own copies. It keeps later revisions
// than its own, which `apply` may be about to use, and on a server those from the cluster's on, for the other nodes.
func (r *Revisions) prune() {
	store, applied, current := r.State.Store.Revisions(), r.State.Member().Applied, r.contact.Revision()
	r.pruned = current
	if applied.Number == 0 {
		return
	}
	if err := store.Prune(func(d revision.Digest, rev revision.Revision) ([]revision.Digest, bool) {
		keep := rev.Number > min(applied.Number, current.Number) || d == current.Digest
		if !r.State.IsServer() {
			theirs, _ := store.ForAgents(d) // the first release gave agents the servers' settings
			keep = rev.Number > applied.Number && theirs == d
		}
		files, _ := planner{r.K3s}.needs(rev) // one that cannot be read needs none
		return files, keep || d == applied.Digest
	}); err != nil {
		r.Host.Log.Warn("cannot delete an old revision", "error", err)
	}
}

func (r *Revisions) tryAlone(ctx context.Context, c change) error {
	c.journal.Unattended, c.journal.Timeout = true, service.OwnTrial
	return r.try(ctx, c)
}

// CatchUp follows the change that is on trial, or takes a revision that the node has missed.
// A failure is only a warning.
func (r *Revisions) CatchUp(ctx context.Context) error {
	if r.Status() != nil {
		r.follow(ctx)
		return nil
	}
	if r.download != nil {
		done, err := r.download.Result()
		if !done {
			return nil
		}
		r.download = nil
		if err != nil {
			r.behind, r.tried = err, r.Host.Monotonic()
		}
	}
	wanted, undone := r.contact.Revision(), r.State.Member().Undone
	if wanted != r.pruned {
		r.prune()
	}
	failedBefore := undone != nil && undone.Number >= wanted.Number
	has := wanted.Number < r.State.Revision() || wanted.Number == r.State.Revision() && !r.incomplete
	if has || wanted.Number == 0 || failedBefore || !r.Host.Due(r.tried, retryEvery) {
		return nil
	}
	err := r.take(ctx, wanted)
	if r.download == nil {
		r.behind, r.tried = err, r.Host.Monotonic()
	}
	return nil
}

// take may only begin a download: first of the revision, and then of what that names.
func (r *Revisions) take(ctx context.Context, ref protocol.RevisionRef) error {
	c, err := r.planSigned(ctx, ref.Digest)
	switch {
	case err != nil:
		return err
	case len(c.Lacks) > 0:
		peers, store := r.Uplink.Peers(), r.State.Store.Revisions()
		r.download = r.Loop.Start(ctx, downloadTimeout, func(ctx context.Context) error {
			return fetch(ctx, peers, store, c.Lacks)
		})
		return nil
	// What a server says does not make an old revision a new one.
	case c.journal.Number != ref.Number:
		return fmt.Errorf("revision %d is signed with another number", ref.Number)
	case len(c.Irreversible) > 0:
		return errors.New("it could not undo " + c.Irreversible[0])
	case c.MayStopK3s():
		if err := r.Lock.Take(ctx, "a new config"); err != nil {
			return err
		}
	}
	r.Host.Log.Info("catching up", "revision", ref.Number)
	return r.tryAlone(ctx, c)
}

func fetch(ctx context.Context, peers uplink.Peers, store revision.Store, files []revision.Digest) error {
	for _, digest := range files {
		put := func(content io.Reader) error { return store.Put(digest, content) }
		if err := uplink.Fetch(ctx, peers, protocol.FetchFile, protocol.File{Digest: digest}, put); err != nil {
			return err
		}
	}
	return nil
}
