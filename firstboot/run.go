//go:build linux

package firstboot

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/api"
	"github.com/prole-image/prole-image/internal/node/apply"
	"github.com/prole-image/prole-image/internal/node/health"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/node/member"
	"github.com/prole-image/prole-image/internal/node/report"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/shutdown"
	"github.com/prole-image/prole-image/internal/node/system"
	"github.com/prole-image/prole-image/internal/node/update"
)

// ErrRestart asks for the program to be started again, since its files have changed.
var ErrRestart = errors.New("the node's files have changed")

// The pauses are for what sends no event, such as another machine or the API.
const (
	pauseWaiting = 2 * time.Second
	pauseJoined  = 5 * time.Second
)

// node wires the owners of all state together. Only the loop's goroutine may use them.
type node struct {
	*service.K3s
	kernel    system.Kernel
	member    *member.Member
	revisions *apply.Revisions
	firstBoot *apply.FirstBoot
	updates   *update.Updates
	disks     *disks
	reporter  *report.Reporter
	// first are the machineSteps of this machine's origin.
	first []step

	// Any goroutine may use these.
	snapshot atomic.Pointer[api.Snapshot]
	setup    *system.Setup
	addons   service.Addons
	monitor  *health.Monitor
	shutdown *shutdown.Machine
}

func newNode(h host.Host) (*node, error) {
	k, err := service.New(h)
	if err != nil {
		return nil, err
	}
	n := &node{K3s: k, kernel: system.Kernel{Host: h, Loop: k.Loop, State: k.State, Machine: k.Machine}}
	n.member = member.New(k, func() { n.revisions.Forget() })
	n.firstBoot, n.setup = &apply.FirstBoot{K3s: k}, system.NewSetup(h, k.Loop, k.State.Manifest)
	n.revisions = apply.New(n.member, n.setup)
	n.disks = &disks{K3s: k, revisions: n.revisions, election: n.member.Election, boots: system.Boots{Host: h}}
	n.monitor = health.New(h, k.Files, n.snapshot.Load)
	n.updates = update.New(k, n.revisions)
	n.shutdown = shutdown.New(k, n.updates.CheckIdle)
	n.reporter = &report.Reporter{Root: h.Root, BootDir: k.State.Manifest.Boot.Dir, Log: h.Log, Notify: h.Notify}
	other := inPlace
	if k.State.Manifest.InPlace != nil {
		other = flashed
	}
	n.first = slices.DeleteFunc(n.machineSteps(), func(s step) bool { return s.on == other })
	k.Loop.Publish, k.Loop.Meanwhile = n.publish, n.stayVisible
	n.publish()
	return n, nil
}

// Run looks after the machine until ctx ends.
func Run(ctx context.Context, h host.Host) error {
	n, err := newNode(h)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	if err := errors.Join(h.Network.Watch(ctx, n.Loop.Wake), h.Watch(ctx, n.Loop.Wake)); err != nil {
		h.Log.Warn("the node will notice some changes late", "error", err)
	}
	server := api.NewServer(requests{n}, h, n.Files, n.State.Store.Revisions())
	group.Go(func() error { return h.Peers.Serve(ctx, server) })
	group.Go(func() error { return n.run(ctx) })
	group.Go(func() error { return n.shutdown.Run(ctx) })
	group.Go(func() error {
		online := func() bool { return n.snapshot.Load().Status.Address != "" }
		n.setup.Run(ctx, online)
		return nil
	})
	group.Go(func() error {
		n.addons.Install(ctx, h, func() (string, *admit.Server) {
			now := n.snapshot.Load()
			return now.Credential.Name, now.Admit
		})
		return nil
	})
	group.Go(func() error {
		n.monitor.Run(ctx)
		return nil
	})
	return group.Wait()
}

func (n *node) run(ctx context.Context) error {
	defer n.reporter.Close()
	defer n.Uplink.Close()
	defer n.API.Disconnect()
	defer n.Loop.CancelJobs()
	defer n.disks.boots.End()
	for ctx.Err() == nil {
		pause := pauseJoined
		if !n.Loop.Ending() {
			n.pass(ctx)
		}
		if n.Loop.Ending() && !n.Loop.Rebooting() {
			time.Sleep(loop.AnswerDelay)
			return ErrRestart
		}
		if !n.Loop.Joined() {
			pause = pauseWaiting
		}
		n.Loop.Pause(ctx, pause)
	}
	return nil
}

// pass runs the steps once, and reports the first failure, which is the root cause.
func (n *node) pass(ctx context.Context) {
	var (
		at     string
		failed error
	)
	run := func(steps []step) (goOn bool) {
		for _, s := range steps {
			if failed == nil {
				n.enter(s.name)
			}
			err := n.Loop.Do(ctx, s.run)
			if err != nil && failed == nil {
				at, failed = s.name, err
			}
			if err != nil && !s.lenient || ctx.Err() != nil || n.Loop.Ending() {
				return false
			}
		}
		return true
	}
	if run(n.first) {
		run(n.clusterSteps(n.State.Mode()))
	}
	if ctx.Err() == nil && !n.Loop.Ending() {
		_ = n.Loop.Do(ctx, n.kernel.MountBoot) // for the status file of a pass that has ended early
		n.API.EndPass()
		n.Loop.Conclude(at, failed)
		n.show()
	}
}

func (n *node) enter(step string) {
	if news := n.Loop.Enter(step); news {
		n.show()
	}
}

// stayVisible runs while a pass waits for a job.
func (n *node) stayVisible(ctx context.Context) error {
	for _, s := range n.first {
		if s.meanwhile != nil && s.meanwhile() {
			_ = s.run(ctx) // the next pass reports a failure
		}
	}
	n.publish()
	return nil
}
