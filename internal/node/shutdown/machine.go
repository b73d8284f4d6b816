//go:build linux

// Package shutdown powers off one machine, or all of a cluster.
//
// For a cluster one server leads, and every machine follows, that server too. All hear of it before any stops, and
// the leader then only holds them back from one stage to the next. So they finish without it, or without a network.
package shutdown

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// begunFile exists from when this machine is bound to power off, with no further drain.
const begunFile = paths.RunDir + "/shutdown"

const (
	// callEvery is the pause between a leader's calls to one machine.
	callEvery = time.Second
	// goneAfter is the silence after which a leader and a machine each go on without the other.
	goneAfter = 30 * time.Second
	// apiTimeout is for each thing that is asked of the Kubernetes API, which may have lost its quorum.
	apiTimeout = 10 * time.Second
	// busyAfter is how long the steps have to give way.
	busyAfter = 30 * time.Second
	poll      = 100 * time.Millisecond
)

// Begun reports whether this machine is on its way off.
func Begun(h host.Host) bool { return h.Exists(begunFile) }

// Begin records that, for the drain's unit and for the node's program if it starts again.
func Begin(h host.Host) error { return h.Write(begunFile, nil, 0o600) }

// Machine is this machine's part in a shutdown. Any goroutine may call its exported methods.
type Machine struct {
	k *service.K3s
	// notUpdating runs in the loop, and fails while packages are being installed.
	notUpdating loop.Func
	// begun is closed at a leader's first call, and ended when the node's program ends.
	begun, ended chan struct{}
	// leading counts the calls of Lead under way, which the power must outlast.
	leading atomic.Int32

	mu       sync.Mutex
	allowed  protocol.ShutdownStage
	heard    time.Time
	progress protocol.ShutdownProgress
}

// New returns one that does nothing until it is asked.
func New(k *service.K3s, notUpdating loop.Func) *Machine {
	return &Machine{k: k, notUpdating: notUpdating, begun: make(chan struct{}), ended: make(chan struct{})}
}

// PowerOff is for this machine alone. Once the drain has begun, nothing calls it off.
func (m *Machine) PowerOff(ctx context.Context, role config.Role) (protocol.ShutdownProgress, error) {
	err := m.k.Loop.Enqueue(ctx, func(ctx context.Context) error {
		if m.k.Loop.Rebooting() {
			return errors.New("the machine is rebooting")
		}
		if err := m.notUpdating(ctx); err != nil {
			return err
		}
		m.endSteps()
		m.warn(Begin(m.k.Host)) // before the cordon, which only a boot lifts
		m.warn(m.k.Loop.Await(ctx, "a drain", m.stopWithin(), func(ctx context.Context) error {
			return service.DrainIfRunning(ctx, m.k.Host, role, "")
		}))
		m.warn(m.stopPods(ctx, m.k.Unit.StopByHand(ctx), nil))
		m.k.Loop.PowerOff(ctx)
		return nil
	})
	return m.report(), err
}

// Follow lets the machine go as far as a stage, and tells how far it is. It does not wait.
func (m *Machine) Follow(stage protocol.ShutdownStage) protocol.ShutdownProgress {
	m.mu.Lock()
	if m.allowed == 0 {
		close(m.begun)
	}
	m.allowed, m.heard = max(m.allowed, stage), time.Now()
	m.mu.Unlock()
	return m.report()
}

// Run follows a leader, if one calls before ctx ends. It takes up a shutdown that the program's restart has cut short.
func (m *Machine) Run(ctx context.Context) error {
	defer close(m.ended)
	if Begun(m.k.Host) {
		m.Follow(protocol.StageCordoned)
	}
	select {
	case <-m.begun:
		m.follow(ctx)
		<-ctx.Done()
	case <-ctx.Done():
	}
	return nil
}

func (m *Machine) follow(ctx context.Context) {
	m.k.Host.Log.Warn("the cluster shuts down")
	m.warn(Begin(m.k.Host))
	m.warn(m.cordon(ctx))
	m.reach(protocol.StageCordoned)

	queued, cancel := context.WithTimeout(ctx, busyAfter)
	defer cancel()
	if m.k.Loop.Enqueue(queued, m.stopInStages) == nil || ctx.Err() != nil {
		return
	}
	m.warn(errors.New("it is busy with other work, and stops its pods only as it powers off"))
	m.reach(protocol.StageWorkloadsStopped)
	m.await(ctx, protocol.StageOff)
	m.powerOff(ctx)
}

func (m *Machine) cordon(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	return service.Cordon(ctx, m.k.Host)
}

// stopInStages runs in the loop, and is the last that does.
func (m *Machine) stopInStages(ctx context.Context) error {
	k := m.k
	m.endSteps()
	// Each wait is a job, so that the machine still answers and feeds its watchdog.
	job := func(run func(context.Context)) {
		_ = k.Loop.Await(ctx, "a shutdown", 8*m.stopWithin(), func(ctx context.Context) error {
			run(ctx)
			return nil
		})
	}
	if m.notUpdating(ctx) != nil {
		m.warn(errors.New("it is installing updates, and stays on until dpkg has ended"))
	}
	snapshot, afterK3s := planSnapshot(k), false
	job(func(ctx context.Context) {
		m.await(ctx, protocol.StageSaved)
		err := snapshot.take(ctx, false)
		afterK3s = errors.Is(err, k3s.ErrNotShared)
		if !afterK3s {
			m.warn(err)
		}
		m.reach(protocol.StageSaved)
		m.await(ctx, protocol.StageWorkloadsStopped)
	})
	afterWorkloads := sync.OnceFunc(func() {
		if afterK3s {
			m.warn(snapshot.take(ctx, true))
		}
		m.reach(protocol.StageWorkloadsStopped)
		m.await(ctx, protocol.StageOff)
	})
	running := k.Unit.StopByHand(ctx)
	afterK3s = afterK3s && running == nil
	m.warn(m.stopPods(ctx, running, afterWorkloads))
	job(func(ctx context.Context) {
		afterWorkloads()
		m.powerOff(ctx)
	})
	return nil
}

// stopPods takes the outcome of k3s's stop. Pods that a kubelet still has are left to the drain's unit, as when
// someone types `poweroff` meanwhile.
func (m *Machine) stopPods(ctx context.Context, running error, afterWorkloads func()) error {
	if err := cmp.Or(running, ctx.Err()); err != nil {
		return fmt.Errorf("it stops its pods only as it powers off: %w", err)
	}
	return m.k.Unit.StopPodsInSteps(ctx, afterWorkloads)
}

func (m *Machine) endSteps() {
	m.k.Loop.End()
	m.k.Loop.Conclude("shutdown", &reason.Blocked{Code: reason.ShuttingDown})
	m.k.Loop.Publish()
}

// powerOff stays until the leader has had time to hear of it.
func (m *Machine) powerOff(ctx context.Context) {
	m.reach(protocol.StageOff)
	began := time.Now()
	until(ctx, func() bool { return time.Since(began) > 2*callEvery && m.leading.Load() == 0 })
	m.k.Host.Log.Info("powering off")
	m.k.Loop.PowerOff(ctx)
}

// await returns once a leader allows a stage, or has fallen silent.
func (m *Machine) await(ctx context.Context, stage protocol.ShutdownStage) {
	until(ctx, func() bool {
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.allowed < stage && time.Since(m.heard) > goneAfter {
			m.k.Host.Log.Warn("going on alone, as the server that leads the shutdown is silent")
			m.allowed = protocol.StageOff
		}
		return m.allowed >= stage
	})
}

func (m *Machine) stopWithin() time.Duration {
	return protocol.StopPodsWithin(m.k.State.Manifest.Drain.Timeout)
}

func (m *Machine) reach(stage protocol.ShutdownStage) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.progress.Done = stage
}

// warn records a failure, if there is one. None ends a shutdown.
func (m *Machine) warn(err error) {
	if err == nil {
		return
	}
	m.k.Host.Log.Warn("the shutdown goes on", "after", err)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.progress.Warnings = append(m.progress.Warnings, fmt.Sprintf("%.500v", err))
}

func (m *Machine) report() protocol.ShutdownProgress {
	m.mu.Lock()
	defer m.mu.Unlock()
	return protocol.ShutdownProgress{Done: m.progress.Done, Warnings: slices.Clone(m.progress.Warnings)}
}

// until returns when done, or when ctx ends.
func until(ctx context.Context, done func() bool) {
	for !done() && sleep(ctx, poll) {
	}
}

// sleep reports whether ctx has outlasted it.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
