package addons

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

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
