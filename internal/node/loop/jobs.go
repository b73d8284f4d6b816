//go:build linux

package loop

import (
	"context"
	"fmt"
	"slices"
	"time"
)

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

// Start begins a job beside which the steps go on, such as a download. Its end begins a pass.
func (l *Loop) Start(ctx context.Context, timeout time.Duration, run Func) *Job {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
	job := &Job{cancel: cancel, done: make(chan struct{})}
	go func() {
		defer cancel()
		job.err = run(ctx)
		close(job.done)
		select {
		case l.jobEnded <- struct{}{}:
		default:
		}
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
		case <-tick.C:
			_ = l.Do(ctx, l.Meanwhile) // the next pass reports a failure
			if time.Since(began) >= busyAfter {
				refused = l.requests
			}
		}
	}
}

// Callback is how a job of Await has the loop do something for it.
func (l *Loop) Callback(job context.Context, f Func) func() error {
	return func() error { return send(job, l.callbacks, f) }
}
