//go:build linux

package loop

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/units"
)

// start returns a loop on the bubble's clock, and when it last fed the watchdog.
func start(t *testing.T) (*Loop, *nodetest.Machine, *atomic.Pointer[time.Time]) {
	m, fed := nodetest.New(t), &atomic.Pointer[time.Time]{}
	m.Monotonic, m.Watchdog = time.Now, func() { fed.Store(new(time.Now())) }
	m.Watchdog()
	return New(m.Host), m, fed
}

func untilEnded(ctx context.Context) error {
	<-ctx.Done()
	return context.Cause(ctx)
}

func TestAStepEndsBeforeTheWatchdogWouldEndTheProgram(t *testing.T) {
	unit := nodetest.Must(os.ReadFile(filepath.Join(labtest.RepoRoot(t), "units/system", units.Firstboot)))
	minutes := regexp.MustCompile(`(?m)^WatchdogSec=(\d+m)in$`).FindSubmatch(unit)
	if minutes == nil {
		t.Fatal("the unit has no watchdog")
	}
	synctest.Test(t, func(t *testing.T) {
		l, _, _ := start(t)
		began := time.Now()
		err := l.Do(t.Context(), untilEnded)
		watchdog := nodetest.Must(time.ParseDuration(string(minutes[1])))
		if !errors.Is(err, context.DeadlineExceeded) || time.Since(began) >= watchdog {
			t.Errorf("got %v after %s", err, time.Since(began))
		}
	})
}

func TestALongJobKeepsTheNodeVisibleAndItsStepAlive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, _, fed := start(t)
		l.Conclude("", nil)
		l.Enter("storage")
		var looks int
		l.Meanwhile = func(context.Context) error { looks++; return nil }
		err := l.Do(t.Context(), func(ctx context.Context) error {
			err := l.Await(ctx, "a check", 2*time.Hour, func(job context.Context) error {
				time.Sleep(time.Hour)
				if since := time.Since(*fed.Load()); since > meanwhileEvery {
					t.Errorf("the watchdog was last fed %s ago", since)
				}
				return l.Enqueue(job, func(context.Context) error { return nil })
			})
			return cmp.Or(ctx.Err(), err)
		})
		if err == nil || !strings.Contains(err.Error(), "busy with a check") || looks < 700 {
			t.Errorf("a request got %v, and the node showed itself %d times", err, looks)
		}
		if got := l.Outcome(); got.State != protocol.StateStarting || got.Step != "storage" {
			t.Errorf("a node that is held up for an hour says %+v", got)
		}
	})
}

func TestAJobThatIgnoresItsTimeoutStarvesTheWatchdog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, _, fed := start(t)
		_ = l.Await(t.Context(), "a check", time.Minute, func(context.Context) error {
			time.Sleep(time.Hour)
			if since := time.Since(*fed.Load()); since < 59*time.Minute {
				t.Errorf("the watchdog was fed %s ago", since)
			}
			return nil
		})
	})
}

func TestRequestsRunBesideAJobWhoseEndBeginsAPass(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, _, _ := start(t)
		began, answer := time.Now(), make(chan error, 1)
		job := l.Start(t.Context(), time.Minute, untilEnded)
		go func() { answer <- l.Enqueue(t.Context(), func(context.Context) error { return io.EOF }) }()
		l.Pause(t.Context(), time.Hour)
		if done, _ := job.Result(); done || !errors.Is(<-answer, io.EOF) {
			t.Error("the request waited for the job, or lost its answer")
		}
		l.Pause(t.Context(), time.Hour)
		if done, err := job.Result(); !done || err == nil || time.Since(began) != time.Minute {
			t.Errorf("after %s the job is done: %t, %v", time.Since(began), done, err)
		}
	})
}

func TestAnEventDuringAJobIsSeenAtOnceAndBeginsAPass(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, _, _ := start(t)
		began, seen := time.Now(), time.Duration(0)
		l.Meanwhile = func(context.Context) error { seen = time.Since(began); return nil }
		l.WakeAfter(time.Second)
		_ = l.Await(t.Context(), "a check", 2*time.Second, untilEnded)
		l.Pause(t.Context(), time.Hour)
		if seen != time.Second || time.Since(began) != 2*time.Second {
			t.Errorf("it was seen after %s, and the next pass began after %s", seen, time.Since(began))
		}
	})
}

func TestRebootIsAskedForUntilItIsTaken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, m, _ := start(t)
		m.Units.Refusals = 2
		ctx, hangUp := context.WithCancel(t.Context())
		l.Reboot(ctx)
		hangUp()
		time.Sleep(time.Hour)
		if got := m.Units.Calls(); len(got) != 3 {
			t.Errorf("it asked %q, want three reboots", got)
		}
	})
}
