// Package addons installs a cluster's add-ons, once. The bundle and the progress
// are kept in the Kubernetes API, so any server can go on where another stopped.
// Objects are created once, and touched again only if `apply` changes their add-on.
package addons

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// The lease passes on when the record has stood still for leaseTime. Each server
// times that for itself, so their clocks need not agree.
const (
	renewEvery = 10 * time.Second
	leaseTime  = 45 * time.Second
)

// Installer is one server's part in one cluster. It is not safe for concurrent use.
type Installer struct {
	// Bundle is the path of the server's own bundle, which need not exist.
	Bundle string
	Log    *slog.Logger
	Now    func() time.Time

	// own is the index of that bundle, and index that of the cluster's.
	own, index *addonfile.Index
	// seen is the record's latest version, and seenAt when that was first seen.
	seen    string
	seenAt  time.Time
	retries map[string]retry
}

type Server struct {
	Client  *kube.Client
	Name    string
	Address netip.Addr
}

// Report is the cluster's record. It is zero for a cluster without add-ons.
type Report struct {
	Addons []protocol.Addon
	VIP    netip.Addr
	// Busy is true until all are ready.
	Busy bool
	// Differs is true if this server's own bundle has other add-ons than the cluster.
	Differs bool
}

// Advance does what can be done now, if this server can have the lease.
func (in *Installer) Advance(ctx context.Context, s Server) (Report, error) {
	var ownErr error
	if in.own == nil {
		in.own, ownErr = readIndex(in.Bundle)
	}
	stored, err := kube.Load[record](ctx, s.Client, recordName)
	missing := err == nil && stored.Version() == ""
	switch {
	case (missing || err != nil) && in.own == nil && in.seen == "":
		return Report{}, ownErr // as far as this server knows, there are no add-ons
	// Deleting the record asks for a new start from the bundle of the next server to boot, and not from this one's.
	case missing && in.seen != "":
		return Report{}, ownErr
	case missing:
		err = store(ctx, s.Client, in.Bundle, in.own, stored)
	}
	if err != nil {
		return Report{}, err
	}
	in.observe(stored.Version())
	r := &stored.Value
	if !r.done() && (r.Holder == "" || r.Holder == s.Name || in.stillFor(leaseTime)) {
		if err := (&round{in, s, stored, r}).run(ctx); err != nil {
			return Report{}, err
		}
	}
	report := Report{VIP: r.VIP, Busy: !r.done(), Differs: in.own != nil && in.own.ID != r.ID}
	for _, p := range r.Addons {
		if p.State != protocol.AddonReady {
			p.Server = r.Holder
		}
		report.Addons = append(report.Addons, p.Addon)
	}
	return report, nil
}

func (in *Installer) observe(version string) {
	if version != in.seen {
		in.seen, in.seenAt = version, in.Now()
	}
}

func (in *Installer) stillFor(d time.Duration) bool { return in.Now().Sub(in.seenAt) >= d }

const (
	maxDetail = 600
	// The pause before another try at an object doubles between these bounds, since each try unpacks the bundle.
	firstRetry = 2 * time.Second
	lastRetry  = time.Minute
)

// obstacle is why an add-on cannot go on now.
type obstacle struct {
	state  protocol.AddonState
	detail string
}

func waiting(format string, args ...any) *obstacle {
	return &obstacle{protocol.AddonWaiting, fmt.Sprintf(format, args...)}
}

func failed(format string, args ...any) *obstacle {
	return &obstacle{protocol.AddonFailed, fmt.Sprintf(format, args...)}
}

type retry struct {
	at    time.Time
	pause time.Duration
	why   *obstacle
}

// round is one pass of the server that holds the lease. An error from any of its methods
// means that the record could not be written, so that the lease may be lost.
type round struct {
	*Installer
	Server
	stored *kube.Record[record]
	// record is its value.
	record *record
}

func (t *round) run(ctx context.Context) error {
	if t.record.Holder != t.Name {
		t.Log.Info("taking on the add-ons", "after", t.record.Holder)
		t.record.Holder = t.Name
	}
	if err := t.save(ctx); err != nil {
		return err
	}
	unreadable := t.loadIndex(ctx)
	for i := range t.record.Addons {
		p := &t.record.Addons[i]
		if p.State == protocol.AddonReady {
			continue
		}
		var stop *obstacle
		var err error
		if unreadable != nil {
			stop = failed("%v", unreadable)
		} else {
			stop, err = t.advance(ctx, t.index.Addons[i], p)
		}
		if err != nil {
			return err
		}
		t.conclude(p, stop)
		if t.record.done() {
			t.record.Holder = ""
			if err := t.record.sweep(ctx, t.Client); err != nil {
				t.Log.Warn("cannot delete unused copies of the add-ons", "error", err)
			}
		}
		if err := t.save(ctx); err != nil {
			return err
		}
	}
	return nil
}

// save writes the record if it has changed, or if the lease is due for renewal.
func (t *round) save(ctx context.Context) error {
	if t.stillFor(renewEvery) {
		t.record.Beat++
	}
	if err := t.stored.Swap(ctx); err != nil {
		return err
	}
	t.observe(t.stored.Version())
	return nil
}

func (t *round) loadIndex(ctx context.Context) error {
	if t.index == nil || t.index.ID != t.record.ID {
		r, err := t.record.open(ctx, t.Client)
		if err != nil {
			return err
		}
		t.index, t.retries = new(r.Index), map[string]retry{}
	}
	if len(t.index.Addons) != len(t.record.Addons) {
		return errors.New("the ConfigMap " + recordName + " has been edited, and lists other add-ons than were stored")
	}
	return nil
}

// advance takes an add-on as far as it goes. It returns no obstacle for one that is ready.
func (t *round) advance(ctx context.Context, a addonfile.Addon, p *progress) (*obstacle, error) {
	if t.record.awaits(a.After) {
		return &obstacle{protocol.AddonPending, "it comes after " + a.After}, nil
	}
	for ; p.Finished < len(a.Steps); p.Finished, p.Created = p.Finished+1, 0 {
		step := a.Steps[p.Finished]
		if p.Step != step.Name {
			p.State, p.Step, p.Detail = protocol.AddonWaiting, step.Name, ""
		}
		if p.Created < step.Count {
			last := t.retries[a.Name]
			if t.Now().Before(last.at) {
				return last.why, nil
			}
			stop, err := t.createAll(ctx, step, p)
			if stop != nil || err != nil {
				if stop != nil {
					pause := min(max(2*last.pause, firstRetry), lastRetry)
					t.retries[a.Name] = retry{t.Now().Add(pause), pause, stop}
				}
				return stop, err
			}
			delete(t.retries, a.Name)
		}
		if stop := p.awaitAll(ctx, t.Client, step.Waits); stop != nil {
			return stop, nil
		}
	}
	return nil, nil
}

// createAll records each object as it is made, so that one which is then deleted stays deleted.
func (t *round) createAll(ctx context.Context, step addonfile.Step, p *progress) (*obstacle, error) {
	objects, err := t.record.open(ctx, t.Client)
	if err != nil {
		return failed("%v", err), nil
	}
	if p.Update && p.Created == 0 {
		if err := p.noteJobs(ctx, t.Client, step.Waits); err != nil {
			return waiting("the charts' Jobs cannot be read: %v", err), nil
		}
		if err := t.save(ctx); err != nil {
			return nil, err
		}
	}
	for p.Created < step.Count {
		o, err := objects.Object(step.First + p.Created)
		if err != nil {
			return failed("%v", err), nil
		}
		stop := create(ctx, t.Server, o, p.Update)
		if stop != nil {
			return stop, nil
		}
		p.Created++
		if err := t.save(ctx); err != nil {
			return nil, err
		}
	}
	return nil, nil
}

func (t *round) conclude(p *progress, stop *obstacle) {
	if stop == nil {
		p.Addon, p.Jobs = protocol.Addon{Name: p.Name, State: protocol.AddonReady}, nil
		t.Log.Info("an add-on is ready", "name", p.Name)
		return
	}
	detail := strings.Join(strings.Fields(fmt.Sprintf("%.*s", maxDetail, stop.detail)), " ")
	if stop.state == protocol.AddonFailed && p.State != stop.state {
		t.Log.Warn("an add-on has failed", "name", p.Name, "why", detail)
	}
	p.State, p.Detail = stop.state, detail
}
