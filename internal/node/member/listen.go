//go:build linux

package member

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	// roundTimeout is far above a round with its slowest greetings.
	roundTimeout = 2 * time.Minute
	// shortestRound covers three queries.
	shortestRound = time.Second
	// serverLasts is how long after the end of a round its server will do.
	serverLasts = 3 * time.Second
	// followFor is how long an outranked machine asks only its leader, and up to as long again.
	followFor = 30 * time.Second
)

// early is the listening that runs beside the steps before Discover.
type early struct {
	job *loop.Job
	// round is the job's. last is the one before, and lastEnded its end if it was whole.
	round, last *round
	lastEnded   time.Time
}

// starting reports whether a machine that is no member is on its way to Discover, with nothing in the way but time.
func (e *Election) starting() bool {
	err := e.Loop.Outcome().Err
	return err == nil || reason.Is(err, reason.DataDiskSettling) || reason.Is(err, reason.NoNetwork)
}

// Listen begins the rounds of a new machine as soon as it has an address. It waits for nothing.
func (e *Election) Listen(ctx context.Context) error {
	e.noteOutage()
	self := e.Self()
	if self.ClusterID != "" || e.State.Mode() != state.Ours || !e.starting() || e.Uplink.CheckAddress(ctx) != nil {
		if e.early.job != nil {
			e.deaf()
		}
		return nil
	}
	if e.early.job != nil {
		done, err := e.early.job.Result()
		if !done {
			return nil
		}
		r := e.early.round
		e.early = early{last: r}
		if e.note(r, err); err == nil && !r.cut {
			e.early.lastEnded = e.Host.Monotonic()
		}
	}
	// One that is outranked has nothing to gain.
	if last := e.early.last; last == nil || !last.outranked() {
		e.early.round = e.newRound(self)
		e.early.round.whole = last != nil && last.cut
		e.early.job = e.Loop.Start(ctx, roundTimeout, e.early.round.run)
	}
	return nil
}

// newRound opens the window. The last round of that is made to end with it.
func (e *Election) newRound(self election.Machine) *round {
	r := &round{self: self, peers: e.Uplink.Peers(), servers: e.State.Manifest.Servers, length: protocol.Round}
	r.peers.Own = e.hint()
	left := e.heard.Listen(self, e.Host.Monotonic())
	if self.MayInit && left > 0 && left < r.length+shortestRound {
		r.length = max(left, shortestRound)
	}
	r.tooSoon = left > r.length
	return r
}

// finishRound returns a round that has just ended: one of Listen, if that will do, or else a new one.
func (e *Election) finishRound(ctx context.Context, self election.Machine) (r *round, err error) {
	defer e.stopEarly()
	if last := e.early.last; last != nil && last.noSlotAtStake() && !e.Host.Due(e.early.lastEnded, serverLasts) {
		return last, nil
	}
	if job := e.early.job; job != nil {
		stale, _ := job.Result()
		err = job.Wait(ctx)
		if e.note(e.early.round, err); !stale && err == nil && (!e.early.round.cut || e.early.round.self == self) {
			r = e.early.round
		}
	}
	for r == nil || r.unfit() {
		whole := r != nil
		r = e.newRound(self)
		r.whole = whole
		err = r.run(ctx)
		e.note(r, err)
	}
	e.noteOutage()
	return r, err
}

// note gives the election what a round has heard. After one that has ended early, the window begins again.
func (e *Election) note(r *round, interrupted error) {
	e.hear(r.heard...)
	if r.cut && r.outranked() || interrupted != nil {
		e.heard.Deaf()
	}
}

func (e *Election) hear(peers ...protocol.Peer) {
	now := e.Host.Monotonic()
	for _, p := range peers {
		e.heard.Hear(p.Hello.Machine, now)
	}
	e.heard.Clusters(protocol.Clusters(peers), now)
}

func (e *Election) noteOutage() {
	if now := e.Uplink.Outages(); now != e.outages {
		e.outages = now
		e.deaf()
	}
}

// deaf starts the window again.
func (e *Election) deaf() {
	e.stopEarly()
	e.heard.Deaf()
	e.following = nil
}

func (e *Election) stopEarly() {
	if e.early.job != nil {
		e.early.job.Cancel()
	}
	e.early = early{}
}

// DiskReady is for a data disk that has just passed the guard. A machine that was not listening meanwhile begins anew.
func (e *Election) DiskReady() {
	if e.early.job == nil {
		e.deaf()
	}
	e.heard.Ready(e.Host.Monotonic())
}

// following is the wait of an outranked machine. It greets only its leader, so a crowd's traffic is linear.
type following struct {
	self   election.Machine
	leader protocol.Peer
	why    error
	until  time.Time
}

func (e *Election) follow(self election.Machine, r *round, why error) {
	e.following = &following{self, r.leader(), why, e.Host.Monotonic().Add(followFor + rand.N(followFor))}
}

// stillFollowing reports whether this machine and its leader are as they were.
func (e *Election) stillFollowing(ctx context.Context, self election.Machine) bool {
	f := e.following
	if f == nil {
		return false
	}
	e.deaf() // it has not been listening
	if f.self != self || e.Host.Monotonic().After(f.until) {
		return false
	}
	p, err := protocol.Greet(ctx, e.Host.Peers, e.State.Credential(), f.leader.Addr)
	if err != nil {
		return false
	}
	e.hear(p)
	was, is := f.leader.Hello, p.Hello
	if is.Machine == was.Machine && is.Serving == was.Serving && is.FreeSlots == was.FreeSlots {
		e.following = f
	}
	return e.following != nil
}
