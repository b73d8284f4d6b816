//go:build linux

package loop

import (
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	// A failure counts as blocked only after this, so that a normal boot raises no alarm and writes nothing.
	blockedAfter = 10 * time.Second
	passingFor   = 5 * time.Minute
	// settledAfter keeps a k3s that is only now stopping from counting as healthy.
	settledAfter = 15 * time.Second
)

// Outcome is that of the latest pass.
type Outcome struct {
	State protocol.State
	Step  string
	// Err is nil during the first pass, and once the node has joined.
	Err   error
	since time.Time
}

type Progress struct {
	// Publish shows other goroutines the node as it is now. It is due wherever they must not wait for the pass to end.
	Publish func()

	host    host.Host
	outcome Outcome
	// step is empty between two passes.
	step string
}

func (p *Progress) Outcome() Outcome { return p.outcome }

// Enter records how far a first pass has come, and reports whether that is news. Later passes keep the last outcome.
func (p *Progress) Enter(step string) bool {
	o := &p.outcome
	p.step = step
	if o.Err != nil || o.State == protocol.StateJoined || o.Step == step {
		return false
	}
	o.State, o.Step = protocol.StateStarting, step
	return true
}

// Conclude records the end of a pass: the step that failed first, if one did.
func (p *Progress) Conclude(step string, err error) {
	o := &p.outcome
	p.step = ""
	if err == nil {
		if !p.Joined() {
			*o = Outcome{State: protocol.StateJoined, since: p.host.Monotonic()}
		}
		return
	}
	code := reason.Of(err).Code
	if !reason.Is(o.Err, code) {
		o.since = p.host.Monotonic()
	}
	o.State, o.Step, o.Err = protocol.StateStarting, step, err
	if lasted := p.host.Since(o.since); lasted >= passingFor || lasted >= blockedAfter && !code.Passing() {
		o.State = protocol.StateBlocked
	}
}

// BackTo says at once that the node is starting again from a step, as when it stops k3s on purpose.
func (p *Progress) BackTo(step string) {
	p.outcome = Outcome{State: protocol.StateStarting, Step: step}
	p.Publish()
}

// Joined reports whether every step has passed.
func (p *Progress) Joined() bool { return p.outcome.State == protocol.StateJoined }

// Settled reports whether the node has been joined for a while.
func (p *Progress) Settled() bool { return p.Joined() && p.host.Due(p.outcome.since, settledAfter) }

// FailingFor is how long passes have failed for the same reason.
func (p *Progress) FailingFor() time.Duration {
	if p.outcome.Err == nil {
		return 0
	}
	return p.host.Since(p.outcome.since)
}
