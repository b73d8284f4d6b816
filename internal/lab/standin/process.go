//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"time"
)

// A group is the parts of one k3s process: when one fails, all of them end.
type group struct {
	ctx   context.Context
	fail  context.CancelCauseFunc
	parts sync.WaitGroup
}

func newGroup(ctx context.Context) *group {
	g := &group{}
	g.ctx, g.fail = context.WithCancelCause(ctx)
	return g
}

// wait returns the first failure, once every part has ended.
func (g *group) wait() error {
	<-g.ctx.Done()
	g.parts.Wait()
	return context.Cause(g.ctx)
}

// every calls f at once, and again after each pause.
func (g *group) every(pause time.Duration, f func()) {
	g.parts.Go(func() {
		for f(); sleep(g.ctx, pause); {
			f()
		}
	})
}

// spawn runs a command that was made with ctx. Its exit fails the group,
// unless ctx asked for it.
func (g *group) spawn(ctx context.Context, cmd *exec.Cmd) {
	g.parts.Go(func() {
		err := cmd.Run()
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			g.fail(fmt.Errorf("%s exited: %w", filepath.Base(cmd.Path), err))
		}
		g.fail(fmt.Errorf("%s exited", filepath.Base(cmd.Path)))
	})
}

// command prepares one of the real programs. It dies with this process, even
// after SIGKILL, as the components inside k3s do.
func (n *node) command(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, filepath.Join(n.tools, "bin", name), args...)
	// NOTIFY_SOCKET is left out, or a child would report readiness for us.
	// Collecting garbage less often saves much of the time under emulation.
	cmd.Env = []string{"PATH=" + n.searchPath(), "GOGC=200", "GOMEMLIMIT=600MiB"}
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 2 * time.Second
	return cmd
}

// sleep reports whether the whole time passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// retry calls f until it succeeds or ctx ends. Failures are logged after the
// prefix, a repeated one only every ten seconds.
func retry(ctx context.Context, pause time.Duration, level, prefix string, f func() error) error {
	var last string
	var logged time.Time
	for {
		err := f()
		if err == nil {
			return nil
		}
		if ctx.Err() == nil && (err.Error() != last || time.Since(logged) >= 10*time.Second) {
			last, logged = err.Error(), time.Now()
			logf(level, "%s%v", prefix, err)
		}
		if !sleep(ctx, pause) {
			return context.Cause(ctx)
		}
	}
}
