//go:build linux

package update

import (
	"context"
	"fmt"
	"time"

	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	lookEvery    = time.Minute
	countTimeout = 10 * time.Minute
	// staleAfter is how long lists of packages tell what is pending, and how long a harmless failure is reported.
	staleAfter = 14 * 24 * time.Hour
)

// pending is what the machine's own files say. It fetches nothing, and asks apt only when they have changed.
type pending struct {
	looked time.Time
	// after is the ID of the update that had last ended by then.
	after string
	// changed and lists are the dates of dpkg's and apt's files.
	changed, lists time.Time
	reboot         string

	// job is nil unless apt is being asked. It leaves its answer in counted.
	job     *loop.Job
	counted *int
	count   int
	err     error
}

func (p *pending) look(ctx context.Context, u *Updates) {
	if p.job != nil {
		done, err := p.job.Result()
		if !done {
			return
		}
		p.job, p.count, p.err = nil, *p.counted, err
	}
	every := lookEvery
	if p.err != nil {
		every = retryAfter
	}
	if p.after == u.last.ID && !u.Host.Due(p.looked, every) {
		return
	}
	apt, last := u.apt(), u.last
	changed, lists := apt.Changed(), apt.ListsDate(last.Refreshed)
	same := changed.Equal(p.changed) && lists.Equal(p.lists) && p.err == nil
	p.looked, p.after, p.changed, p.lists, p.reboot = u.Host.Monotonic(), last.ID, changed, lists, apt.WhyReboot(nil)
	switch recorded := last.Done && last.Failure == nil && changed.Equal(last.Changed) && lists.Equal(last.Lists); {
	case recorded && last.Install:
		p.count, p.err = 0, nil
	case recorded:
		p.count, p.err = len(last.Packages), nil
	case !same && !changed.IsZero() && u.Host.Now().Sub(lists) <= staleAfter:
		counted := new(int)
		p.counted, p.job = counted, u.Loop.Start(ctx, countTimeout, func(ctx context.Context) error {
			packages, _, err := apt.Pending(ctx)
			*counted = len(packages)
			return err
		})
	}
}

// Findings are for `health`.
func (u *Updates) Findings() (all []protocol.Finding) {
	last, now, p := u.last, u.Host.Now(), &u.pending
	switch {
	case last.Damage != nil:
		all = append(all, protocol.Finding{Problem: *last.Damage})
	case last.Failure != nil && (last.Installing || !last.DryRun && now.Sub(last.Ended) < staleAfter):
		all = append(all, protocol.Finding{Problem: *last.Failure})
	}
	if err := u.Window.waiting(); err != nil {
		all = append(all, protocol.Wrong(reason.UpdateWaiting, "Cause: %.300v.", err))
	}
	if p.reboot != "" {
		all = append(all, protocol.Wrong(reason.RebootNeeded, "Cause: %s.", p.reboot))
	}
	unknown := func(why string, unasked bool) {
		f := protocol.Unknown(reason.UpdatesPending, "Whether OS packages have updates is not known: %s.", why)
		f.Next = "Run `prole-image update --dry-run`, which fetches the lists of packages."
		f.Unasked = unasked
		all = append(all, f)
	}
	switch date := p.lists.UTC().Format(time.DateOnly); {
	case p.changed.IsZero():
	case p.lists.IsZero():
		unknown("the node has no lists of them", true)
	case now.Sub(p.lists) > staleAfter:
		unknown("the node's lists are from "+date, true) // a vendor's image comes with old ones
	case p.err != nil:
		unknown(fmt.Sprintf("%.300v", p.err), false)
	case p.job != nil:
		unknown("apt is being asked", false)
	case p.count > 0:
		all = append(all, protocol.Wrong(reason.UpdatesPending, "There are %d, as of %s.", p.count, date))
	}
	return all
}
