//go:build linux

package sim

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// History runs the one of a seed: 3 to 7 machines are switched on, and then a few steps of steps.go are taken among
// its faults. It returns how often each step, fault or situation has taken effect.
func History(t *testing.T, seed uint64) (effects map[string]int) {
	t.Helper()
	d := dice{rand.New(rand.NewPCG(seed, 0))}
	setup := Setup{
		Config: Config{Servers: pick(d, []int{1, 1, 3, 3, 3, 3, 3, 5}), Approve: d.oneIn(10)},
		Seed:   seed, Stretch: true,
		Rerun: fmt.Sprintf("seed %d: go test ./internal/lab/sim -run Histories -sim.seed %[1]d", seed),
	}
	Run(t, setup, func(w *World) {
		w.Logf("%+v", setup.Config)
		w.form(d)
		for range 1 + d.IntN(3) {
			w.round(d)
		}
		w.finish()
		w.Settle()
		w.note(func() { effects = maps.Clone(w.effects) })
	})
	return effects
}

// dice make a history's choices. Each goroutine needs its own.
type dice struct{ *rand.Rand }

func (d dice) fork() dice         { return dice{rand.New(rand.NewPCG(d.Uint64(), 0))} }
func (d dice) oneIn(n int) bool   { return d.IntN(n) == 0 }
func pick[T any](d dice, s []T) T { return s[d.IntN(len(s))] }

// upTo prefers short times, which are the more likely to fall into other work.
func (d dice) upTo(limit time.Duration) time.Duration {
	return time.Duration(float64(limit) * d.Float64() * d.Float64())
}

// machine prefers servers, since most rules are about them.
func (d dice) machine(w *World) *Machine {
	if servers := w.servers(); len(servers) > 0 && !d.oneIn(3) {
		return pick(d, servers)
	}
	return pick(d, w.Machines())
}

// servers are the machines that were last made servers.
func (w *World) servers() []*Machine {
	return slices.DeleteFunc(w.Machines(), func(m *Machine) bool { return !m.get().holder.IsServer() })
}

// together runs tasks side by side, each with its own dice.
type together struct {
	sync.WaitGroup
	dice dice
}

func (t *together) after(delay time.Duration, task func(dice)) {
	d := t.dice.fork()
	t.Go(func() {
		time.Sleep(delay)
		task(d)
	})
}

// await checks the invariants until the tasks have ended.
func (w *World) await(tasks *together) {
	var done atomic.Bool
	go func() {
		tasks.Wait()
		done.Store(true)
	}()
	w.Await("the steps have ended", settleLimit, func() error {
		if !done.Load() {
			return errors.New("one goes on")
		}
		return nil
	})
}

// form switches the machines on, in a third of the histories among faults.
func (w *World) form(d dice) {
	servers := w.Config().Servers
	tasks := &together{dice: d}
	for i := range max(servers, pick(d, []int{3, 3, 3, 4, 4, 5, 6, 7})) {
		m := w.addAny(d, i >= servers)
		m.SetClock(pick(d, []Clock{NoClock, RTC, RTC, NTP}), 0)
		m.SetDiskWait(d.upTo(30 * time.Second))
		if d.oneIn(4) {
			tasks.after(d.upTo(40*time.Second), func(d dice) {
				m.SetLink(false)
				time.Sleep(d.upTo(20 * time.Second))
				m.SetLink(true)
			})
		}
		if i == 0 {
			m.SetClock(NTP, 0)
		}
		tasks.after(d.upTo(40*time.Second), func(dice) { m.PowerOn() })
	}
	for range pick(d, []int{0, 0, 0, 0, 1, 2}) {
		tasks.after(d.upTo(2*time.Minute), w.strike)
	}
	w.await(tasks)
	if w.Config().Approve {
		w.approveAll()
	}
	w.rest(5 * time.Minute)
}

// addAny adds a machine that may start the cluster, or else a spare one of any kind.
func (w *World) addAny(d dice, spare bool) *Machine {
	if !spare {
		return w.Add(config.RoleAuto)
	}
	role := pick(d, []config.Role{
		config.RoleAuto, config.RoleAuto, config.RoleAgent, config.RoleAgent, config.RoleServer,
	})
	if d.oneIn(12) {
		return w.AddTwin(pick(d, w.Machines()), role)
	}
	m := w.Add(role)
	if d.oneIn(12) {
		m.SetDisk(OnSD)
	}
	return m
}

// rest gives the nodes a while to settle, and goes on if they have not.
func (w *World) rest(limit time.Duration) { _ = w.poll(limit, w.settled) }

// approveAll approves the machines as they ask.
func (w *World) approveAll() {
	_ = w.poll(10*time.Minute, func() error {
		for _, m := range w.Machines() {
			if s, _ := m.Status(); s.Reason != nil && s.Reason.Code == reason.NeedsApproval {
				_ = w.Owner.Approve(m) // the next look tries again
			}
		}
		return w.settled()
	})
}

// round is a step of the owner's, perhaps one of the second operator's, and up to two faults.
func (w *World) round(d dice) {
	tasks := &together{dice: d}
	tasks.after(d.upTo(20*time.Second), w.Owner.takeStep)
	if d.oneIn(3) {
		tasks.after(d.upTo(20*time.Second), w.Second.takeStep)
	}
	for range pick(d, []int{0, 1, 1, 1, 2}) {
		tasks.after(d.upTo(90*time.Second), w.strike)
	}
	w.await(tasks)
	if d.oneIn(2) {
		w.rest(2 * time.Minute)
	}
}

// finish ends the faults, and has the owner help where that is not enough.
func (w *World) finish() {
	w.endFaults()
	for range 6 {
		if w.poll(8*time.Minute, w.settled) == nil {
			return
		}
		for _, m := range w.Machines() {
			_ = w.Owner.help(m) // the next round tries again
		}
	}
}

// help does for a machine what a node may not do by itself, and only where an operator or a fault has made it needed.
func (l *Laptop) help(m *Machine) error {
	var halfRemoved, harmed bool
	l.w.note(func() {
		for _, c := range l.w.seen.clusters {
			done, begun := c.removed[m.Name]
			halfRemoved, harmed = halfRemoved || begun && !done, harmed || c.harmed
		}
	})
	trouble := m.Joined()
	says := func(text string) bool { return strings.Contains(trouble.Error(), text) }
	switch {
	case halfRemoved:
		// As `remove` says, etcd may need the vote of the server that it has stopped.
		if err := l.Remove(m); err == nil || trouble == nil || !says(string(reason.K3sStopped)) {
			return err
		}
		return l.Reboot(m)
	case trouble == nil:
	case m.K3s.Hung() && says("It is not restarted"):
		return l.Forced().Reboot(m)
	// It has given up its datastore for a restore that came to nothing, and is still in etcd.
	case harmed && says("duplicate node name"):
		return l.Remove(m)
	case m.get().disksReplaced > 0:
		return l.Approve(m)
	}
	return nil
}

// takeStep is free to fail: the invariants hold all the same.
func (l *Laptop) takeStep(d dice) {
	s := pick(d, steps)
	if d.oneIn(10) {
		ctx, cancel := context.WithTimeout(l.ctx, d.upTo(2*time.Minute))
		defer cancel()
		l = l.Within(ctx)
	}
	if s.run(l, d.machine(l.w), d) == nil {
		l.w.tookEffect(s.name)
	}
}

// strike returns when its fault has ended.
func (w *World) strike(d dice) {
	f := pick(d, faults)
	end := f.begin(d.machine(w), d)
	w.tookEffect(f.name)
	if end != nil {
		time.Sleep(d.upTo(pick(d, []time.Duration{time.Minute, time.Minute, 6 * time.Minute})))
		end()
	}
}
