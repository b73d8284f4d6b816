//go:build linux

// Package apply takes the node to a revision of the config: it plans the change, tries it, and confirms or undoes it.
package apply

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/node/member"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/trial"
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
	contact *member.Contact

	// trial is nil unless a change is on trial, or its outcome is not yet recorded.
	trial *trial.Journal
	// behind is why the node could not take the cluster's revision when it last tried.
	behind error
	tried  time.Time
	// download is nil unless one is under way.
	download *loop.Job
}

// New reads the journal of a trial, so that the first status shows it.
func New(m *member.Member) *Revisions {
	journal, _ := trial.At(m.Host.Root).Read() // Resume reports a failure
	return &Revisions{K3s: m.K3s, contact: m.Contact, trial: journal}
}

// Forget is for a node that has left its cluster.
func (r *Revisions) Forget() { r.behind, r.tried, r.download = nil, time.Time{}, nil }

// OnTrial is true until the outcome of a change is recorded.
func (r *Revisions) OnTrial() bool { return r.trial != nil }

// Status is nil unless a change is on trial, or the program that it brought has yet to plan it again.
func (r *Revisions) Status() *protocol.Trial {
	switch j, record := r.trial, r.State.Member(); {
	case j != nil:
		healthy := j.State == trial.Trying && !r.Loop.Ending() && j.Runs(thisBoot(r.Host)) && r.Loop.Settled()
		return &protocol.Trial{Number: j.Number, Healthy: healthy, Unattended: j.Unattended}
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
	return planner{r.K3s}.plan(ctx, digest, rev)
}
