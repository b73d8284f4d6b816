//go:build linux

// Package sim runs real nodes and the real operator in one process, on the fake time of testing/synctest. Each node
// has a directory for its disks. systemd, the LAN and the clocks are played here, and k3s by package fakek3s.
//
// A test calls Run and scripts a World, or lets a seed do that: see History and the table in steps.go. Either way
// the rules of invariants.go are checked all along, and those of settle.go by Settle.
package sim

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prole-image/prole-image/internal/lab/sim/fakek3s"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Setup describes a World.
type Setup struct {
	Config
	// Seed decides which packets are lost, and how long the others take.
	Seed uint64
	// Stretch lengthens the pauses of a node that has had nothing new to say for a while, which saves most of the CPU.
	Stretch bool
	// Rerun is printed with a failure.
	Rerun string
}

// World is one LAN with its machines and two operators. Only the function that Run calls may use Sleep, Await, Must
// and Settle, since they end the test at a failure.
type World struct {
	// Owner holds the cluster key. Second is another administrator, with a copy of the project.
	Owner, Second *Laptop
	// Site, if set before the first boot, answers the nodes' downloads.
	Site func(*http.Request) (*http.Response, error)
	K3s  *fakek3s.World

	t     *testing.T
	setup Setup
	dir   string
	began time.Time
	// ctx ends with the World.
	ctx context.Context
	// stopping makes one step of a stop of k3s and the check before it.
	stopping sync.Mutex

	// mu guards the rest, and the state of each Machine. It is never held over a wait, which would stall synctest, nor
	// over a call of fakek3s, which takes it in its callbacks.
	mu       sync.Mutex
	rand     *rand.Rand
	config   Config
	kernels  int // that the mirror has published
	machines []*Machine
	lan      lanState
	seen     observations
	trace    []string
	failure  string
	// effects counts what has really happened, by name.
	effects map[string]int
}

// today is when every World begins.
var today = time.Date(2026, 6, 1, 12, 0, 0, 0, time.UTC)

// Run calls script with a World that has no machines yet. A failure is printed with the trace.
func Run(t *testing.T, setup Setup, script func(*World)) {
	t.Helper()
	dir := scratchDir(t)
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(today))
		ctx, cancel := context.WithCancel(context.Background())
		w := &World{
			t: t, setup: setup, dir: dir, began: time.Now(), ctx: ctx, config: setup.Config,
			rand: rand.New(rand.NewPCG(setup.Seed, 1)), effects: map[string]int{},
			seen: observations{clusters: map[string]*cluster{}, replaced: map[*fakek3s.Cluster]bool{}},
		}
		w.K3s = &fakek3s.World{
			Log:  func(m *fakek3s.Machine, text string) { w.log(m.Name, "k3s: %s", text) },
			Lose: func(*fakek3s.Machine, *http.Request) bool { return w.loses("an answer of the API is lost", 4) },
		}
		w.Owner, w.Second = w.newLaptop(trust.Owner), w.newLaptop("second")
		defer w.end(cancel)
		script(w)
		w.check()
	})
}

// scratchDir is in memory if possible, since the nodes sync every write.
func scratchDir(t *testing.T) string {
	dir, err := os.MkdirTemp("/dev/shm", "prole-sim")
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func (w *World) end(cancel func()) {
	w.mu.Lock()
	trace, failure := strings.Join(w.trace, "\n"), w.failure
	w.mu.Unlock()
	switch {
	case failure != "":
		w.t.Errorf("trace:\n%s\n\n%s\n%s", trace, failure, w.setup.Rerun)
	case w.t.Failed() || *showTrace:
		w.t.Logf("trace:\n%s", trace)
	}
	cancel()
	for _, m := range w.Machines() {
		m.powerOff(false)
		roots.Delete(m.root)
	}
	time.Sleep(24 * time.Hour) // for whatever sleeps without a context
}

var showTrace = flag.Bool("sim.trace", false, "print the trace of a simulation that passes, too")

// Logf adds a line to the trace.
func (w *World) Logf(format string, args ...any) { w.log("*", format, args...) }

func (w *World) log(who, format string, args ...any) {
	line := fmt.Sprintf("%7.1f %-6s %s", time.Since(w.began).Seconds(), who, fmt.Sprintf(format, args...))
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.failure == "" {
		w.trace = append(w.trace, line)
	}
}

// Trace returns the lines so far.
func (w *World) Trace() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.trace)
}

// Failf ends the trace with a failure. Any goroutine may call it; the script ends at its next wait.
func (w *World) Failf(format string, args ...any) {
	w.log("FAIL", format, args...)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.failure = cmp.Or(w.failure, fmt.Sprintf(format, args...))
}

func (w *World) endIfFailed() {
	w.mu.Lock()
	failed := w.failure != ""
	w.mu.Unlock()
	if failed {
		w.t.FailNow()
	}
}

// Must ends the test at an error.
func (w *World) Must(err error) {
	if err != nil {
		w.Failf("%v", err)
	}
	w.endIfFailed()
}

// tookEffect counts a step, a fault or a situation.
func (w *World) tookEffect(name string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.effects[name]++
}

// Sleep lets time pass, and then checks the invariants.
func (w *World) Sleep(d time.Duration) {
	time.Sleep(d)
	w.check()
}

// Await waits until check passes, and ends the test if it has not within limit.
func (w *World) Await(what string, limit time.Duration, check func() error) {
	if err := w.poll(limit, check); err != nil {
		w.Must(fmt.Errorf("waited %v until %s: %w", limit, what, err))
	}
}

// poll looks less and less often, and returns the last failure.
func (w *World) poll(limit time.Duration, check func() error) error {
	for began := time.Now(); ; w.Sleep(min(2*time.Second+time.Since(began)/8, time.Minute)) {
		if err := check(); err == nil || time.Since(began) >= limit {
			return err
		}
	}
}

// Go runs f beside the script. The function that it returns waits for f's result.
func (w *World) Go(f func() error) (wait func() error) {
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		err = f()
	}()
	return func() error {
		<-done
		return err
	}
}

// sleep reports whether ctx has lasted that long.
func sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-ctx.Done():
	case <-timer.C:
	}
	return ctx.Err() == nil
}
