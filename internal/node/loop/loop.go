//go:build linux

// Package loop is the goroutine that runs the node's steps and owns their state. It keeps each step within a deadline,
// runs long work as jobs, takes requests from other goroutines, and feeds systemd's watchdog.
package loop

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
)

const (
	// stepTimeout does not count the wait for a job. It is below WatchdogSec, which is for a step that ignores it.
	stepTimeout = 4 * time.Minute
	// AnswerDelay lets the answer to a request leave before the program ends.
	AnswerDelay = 500 * time.Millisecond
)

// Func is a step, a request or a job.
type Func = func(context.Context) error

// Loop is for one goroutine, except where a method says otherwise.
type Loop struct {
	Progress
	// Meanwhile runs while the loop waits for a job: at each Wake, and every few seconds.
	Meanwhile Func

	requests, callbacks chan call
	deadline            *time.Timer
	jobs                []*Job
	wake                chan struct{}
	done                map[string]bool

	ending    bool
	rebooting atomic.Bool
}

// call is a Func that another goroutine waits for.
type call struct {
	run  Func
	done chan error
}

func New(h host.Host) *Loop {
	return &Loop{
		Progress:  Progress{host: h, Publish: func() {}},
		Meanwhile: func(context.Context) error { return nil },
		requests:  make(chan call), callbacks: make(chan call), wake: make(chan struct{}, 1),
		done: map[string]bool{},
	}
}

// Do runs one step within its deadline.
func (l *Loop) Do(ctx context.Context, step Func) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	outer := l.deadline
	l.deadline = time.AfterFunc(stepTimeout, func() { cancel(context.DeadlineExceeded) })
	err := step(ctx)
	l.deadline.Stop()
	l.deadline = outer
	l.host.Watchdog()
	return err
}

// Wake, from any goroutine, begins a pass at once, or after the one that is under way.
func (l *Loop) Wake() {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// WakeAfter is for a step that knows when its wait will end.
func (l *Loop) WakeAfter(d time.Duration) { time.AfterFunc(d, l.Wake) }

// Pause waits until the next pass is due: after d, a Wake, the end of a job, or a request, which it runs.
func (l *Loop) Pause(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-l.host.After(d):
	case <-l.wake:
	case request := <-l.requests:
		if l.ending {
			request.done <- errors.New("the machine is rebooting")
			break
		}
		err := l.Do(ctx, request.run)
		l.Publish() // the caller's next look must see what was done
		request.done <- err
	}
	l.host.Watchdog()
}

// Enqueue, from any goroutine, runs f between two passes. Once f has begun it is finished, even if ctx ends.
func (l *Loop) Enqueue(ctx context.Context, f Func) error { return send(ctx, l.requests, f) }

func send(ctx context.Context, to chan<- call, f Func) error {
	c := call{f, make(chan error, 1)}
	select {
	case to <- c:
		return <-c.done
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Once runs a task until it has succeeded one time.
func (l *Loop) Once(task string, f func() error) error {
	if l.done[task] {
		return nil
	}
	err := f()
	l.done[task] = err == nil
	return err
}

// Try runs a task one time, and only logs a failure.
func (l *Loop) Try(task string, f func() error) {
	_ = l.Once(task, func() error {
		if err := f(); err != nil {
			l.host.Log.Warn("cannot "+task, "error", err)
		}
		return nil
	})
}

// End lets no further step run in this process. Unless the machine reboots, the program starts again.
func (l *Loop) End() { l.ending = true }

func (l *Loop) Ending() bool { return l.ending }

// Reboot, from any goroutine, asks systemd in the background until it has agreed.
func (l *Loop) Reboot(ctx context.Context) { l.goDown(ctx, "reboot", l.host.Services.Reboot) }

// PowerOff is Reboot for a machine that stays off.
func (l *Loop) PowerOff(ctx context.Context) { l.goDown(ctx, "power off", l.host.Services.PowerOff) }

func (l *Loop) goDown(ctx context.Context, verb string, ask Func) {
	l.rebooting.Store(true)
	ctx = context.WithoutCancel(ctx)
	go func() {
		for pause := AnswerDelay; ; pause = min(2*pause, time.Minute) {
			time.Sleep(pause)
			err := ask(ctx)
			if err == nil {
				return
			}
			l.host.Log.Error("cannot "+verb, "error", err)
		}
	}()
}

func (l *Loop) Rebooting() bool { return l.rebooting.Load() }

const (
	meanwhileEvery = 5 * time.Second
	// busyAfter is how long requests are kept waiting behind a job.
	busyAfter = time.Minute
)

// Job is long work in a goroutine of its own. It is given copies, and never touches the state of the steps.
type Job struct {
	cancel context.CancelFunc
	done   chan struct{}
	err    error
}

// Result does not wait.
func (j *Job) Result() (done bool, _ error) {
	select {
	case <-j.done:
		return true, j.err
	default:
		return false, nil
	}
}

// Wait returns once the job has ended. The end of ctx tells it to.
func (j *Job) Wait(ctx context.Context) error {
	defer context.AfterFunc(ctx, j.cancel)()
	<-j.done
	return j.err
}

// Cancel tells the job to end.
func (j *Job) Cancel() { j.cancel() }

// Start begins a job beside which the steps go on, such as a download. Its end begins a pass.
func (l *Loop) Start(ctx context.Context, timeout time.Duration, run Func) *Job {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
	job := &Job{cancel: cancel, done: make(chan struct{})}
	go func() {
		defer cancel()
		job.err = run(ctx)
		close(job.done)
		l.Wake()
	}()
	l.jobs = append(slices.DeleteFunc(l.jobs, func(j *Job) bool { done, _ := j.Result(); return done }), job)
	return job
}

// CancelJobs tells those of Start to end.
func (l *Loop) CancelJobs() {
	for _, job := range l.jobs {
		job.cancel()
	}
}

// Await runs a job under which k3s must not start, such as e2fsck or a restore, so no further step runs until it ends.
// The watchdog is fed only within the timeout. what completes "the node is busy with".
func (l *Loop) Await(ctx context.Context, what string, timeout time.Duration, run Func) error {
	if l.deadline != nil {
		l.deadline.Stop()
		defer l.deadline.Reset(stepTimeout)
	}
	defer l.host.Watchdog()
	job, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- run(job) }()

	tick := time.NewTicker(meanwhileEvery)
	defer tick.Stop()
	var refused chan call
	// The steps before this one have not seen what has woken it.
	var woken bool
	defer func() {
		if woken {
			l.Wake()
		}
	}()
	for began := time.Now(); ; {
		select {
		case err := <-done:
			return err
		case <-job.Done():
			return <-done
		case c := <-l.callbacks:
			c.done <- l.Do(ctx, c.run)
		case c := <-refused:
			c.done <- fmt.Errorf("the node is busy with %s; try again when that has ended", what)
		case <-l.wake:
			woken = true
			_ = l.Do(ctx, l.Meanwhile)
		case <-tick.C:
			_ = l.Do(ctx, l.Meanwhile) // the next pass reports a failure
			if time.Since(began) >= busyAfter {
				refused = l.requests
			}
			// What the last pass found no longer holds.
			if refused != nil && l.step != "" && l.Joined() {
				l.BackTo(l.step)
			}
		}
	}
}

// Callback is how a job of Await has the loop do something for it.
func (l *Loop) Callback(job context.Context, f Func) func() error {
	return func() error { return send(job, l.callbacks, f) }
}
