//go:build linux

package sim

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prole-image/prole-image/firstboot"
	"github.com/prole-image/prole-image/internal/lab/sim/fakek3s"
	"github.com/prole-image/prole-image/internal/node/command"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/units"
)

// The settings of the units in package units.
const (
	watchdogAfter    = 5 * time.Minute
	nodeRestartDelay = 3 * time.Second
	k3sRestartDelay  = 5 * time.Second
	undoRestartDelay = 10 * time.Second
	trialJournal     = paths.TrialDir + "/journal.json"
	rebootParameter  = "/run/systemd/reboot-param"
)

// boot is systemd, from a machine's start until its power is off.
type boot struct {
	m      *Machine
	ctx    context.Context
	cancel func()
	began  time.Time

	shuttingDown   atomic.Bool
	bootDiskWrites atomic.Int64

	// follows is set once a server has told it of a shutdown of the cluster.
	follows atomic.Bool

	// World.mu guards these.
	units map[string]*unit
	// endK3s ends the k3s that runs now, but not its unit.
	endK3s func()
	exits  []exit
	// wake tells the node's program of an event.
	wake func()
}

// unit is one that has been started. done is closed when it has stopped.
type unit struct {
	ctx    context.Context
	cancel func()
	done   chan struct{}
}

// exit is an end of k3s that nobody has asked for.
type exit struct {
	at   time.Time
	line string
}

func newBoot(m *Machine) *boot {
	b := &boot{m: m, began: time.Now(), units: map[string]*unit{}, endK3s: func() {}, wake: func() {}}
	b.ctx, b.cancel = context.WithCancel(context.Background())
	return b
}

func (b *boot) startUnits() {
	if exists(b.m.root + trialJournal) {
		b.restart(units.Undo)
	}
	b.restart(units.Firstboot)
}

func (m *Machine) wake() {
	m.set(func() {
		if m.boot != nil {
			m.boot.wake()
		}
	})
}

func isK3s(name string) bool { return name == units.K3sServer || name == units.K3sAgent }

func (b *boot) unit(name string) (u *unit) {
	b.m.set(func() { u = b.units[name] })
	return u
}

func (b *boot) runs(name string) bool {
	u := b.unit(name)
	return u != nil && u.ctx.Err() == nil
}

// restart starts a unit once its former run has ended.
func (b *boot) restart(name string) {
	u := &unit{done: make(chan struct{})}
	u.ctx, u.cancel = context.WithCancel(b.ctx)
	var old *unit
	b.m.set(func() { old, b.units[name] = b.units[name], u })
	if old != nil {
		old.cancel()
	}
	go func() {
		defer b.m.wake()
		defer close(u.done)
		defer u.cancel()
		if old != nil {
			<-old.done
		}
		switch name {
		case units.Firstboot:
			b.runNode(u.ctx)
		case units.Undo:
			b.runUndo(u.ctx)
		case units.Update:
			b.runUpdate(u.ctx)
		case units.K3sServer:
			b.runK3s(u.ctx, config.RoleServer)
		case units.K3sAgent:
			b.runK3s(u.ctx, config.RoleAgent)
		default:
			b.m.w.Failf("%s starts %s, which the simulation does not play", b.m, name)
		}
	}()
}

func (b *boot) stop(name string) {
	if u := b.unit(name); u != nil {
		u.cancel()
		<-u.done
	}
}

func (b *boot) runNode(ctx context.Context) {
	for running := ctx.Err() == nil; running; running = sleep(ctx, nodeRestartDelay) {
		life, kill := context.WithCancel(ctx)
		p := b.newProcess(life)
		p.feedWatchdog()
		go p.watchdog(kill)
		err := firstboot.Run(life, p.host())
		if life.Err() == nil && !errors.Is(err, firstboot.ErrRestart) {
			b.m.w.Failf("the node's program on %s has ended: %v", b.m, err)
		}
		kill()
	}
}

func (p *process) feedWatchdog() {
	p.fedAt.Store(time.Now().UnixNano())
	p.stuck.Store(false)
}

func (p *process) watchdog(kill func()) {
	left := func() time.Duration { return time.Until(time.Unix(0, p.fedAt.Load()).Add(watchdogAfter)) }
	for left() > 0 {
		if !sleep(p.ctx, left()) {
			return
		}
	}
	if !p.stuck.Load() {
		p.m.w.Failf("%s has not fed the watchdog for %v, though no fault holds it up", p.m, watchdogAfter)
	}
	p.m.log("systemd's watchdog ends the node's program")
	p.m.w.tookEffect("the watchdog restarts a stuck node")
	p.m.set(func() { p.m.stuckUntil = time.Time{} })
	kill()
}

func (b *boot) runUndo(ctx context.Context) {
	for running := ctx.Err() == nil; running; running = sleep(ctx, undoRestartDelay) {
		if command.Undo(ctx, b.newProcess(ctx).host()) == nil {
			return
		}
	}
}

func (b *boot) runK3s(ctx context.Context, role config.Role) {
	for pause := k3sRestartDelay; ctx.Err() == nil; sleep(ctx, pause) {
		began := time.Now()
		line := b.runK3sOnce(ctx, role)
		if ctx.Err() != nil {
			return
		}
		b.m.log("k3s has ended: %.200s", strings.ReplaceAll(line, b.m.root, ""))
		b.m.set(func() { b.exits = append(b.exits, exit{time.Now(), line}) })
		if b.m.w.setup.Stretch && time.Since(began) < 30*time.Second && len(b.k3sExits(2*time.Minute)) > 2 {
			pause = min(2*pause, longestPause)
		} else {
			pause = k3sRestartDelay
		}
	}
}

// runK3sOnce returns the last line of its log.
func (b *boot) runK3sOnce(ctx context.Context, role config.Role) string {
	m := b.m
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	m.set(func() { b.endK3s = cancel })
	before := m.get().disks
	if err := command.Guard(b.newProcess(ctx).host(), role); err != nil {
		m.w.tookEffect("the guard refuses a start of k3s")
		return "guard: " + err.Error()
	}
	if ctx.Err() == nil {
		m.checkStart(role, before)
	}
	if err := m.K3s.Run(ctx, role); err != nil {
		return fakek3s.JournalLine(err)
	}
	return "panic: a crash"
}

func (b *boot) crashK3s() { b.m.set(func() { b.endK3s() }) }

// killK3s does not wait, since a step of k3s may be what calls it.
func (b *boot) killK3s() {
	for _, name := range []string{units.K3sServer, units.K3sAgent} {
		if u := b.unit(name); u != nil {
			u.cancel()
		}
	}
}

func (b *boot) k3sExits(within time.Duration) (recent []exit) {
	b.m.set(func() { recent = slices.Clone(b.exits) })
	return slices.DeleteFunc(recent, func(e exit) bool { return time.Since(e.at) > within })
}

// k3sJournal plays journalctl.
func (b *boot) k3sJournal(args []string) (text []byte) {
	within := time.Since(b.began)
	for _, arg := range args {
		if since, ok := strings.CutPrefix(arg, "--since=-"); ok {
			within, _ = time.ParseDuration(since)
		}
	}
	for _, e := range b.k3sExits(within) {
		text = fmt.Appendf(text, "%s\nk3s.service: Scheduled restart job.\n", e.line)
	}
	return text
}

// stopK3s ends a unit of k3s for the node, or for the operator. It reports whether that ran.
func (b *boot) stopK3s(name, why string) (ran bool) {
	b.m.w.stopping.Lock()
	defer b.m.w.stopping.Unlock()
	if !b.runs(name) {
		return false
	}
	b.m.checkStop(why)
	b.unit(name).cancel()
	return true
}

// reboot does what the drain unit does at a shutdown, and boots again. ours is false for one that was typed by hand.
func (b *boot) reboot(ours bool) { b.shutDown(ours, true) }

func (b *boot) shutDown(ours, again bool) {
	if b.shuttingDown.Swap(true) {
		return
	}
	m := b.m
	go func() {
		b.stop(units.Undo)
		b.stop(units.Firstboot)
		b.stop(units.Update)
		h := b.newProcess(b.ctx).host()
		if err := command.Drain(b.ctx, h); err != nil {
			h.Log.Warn("the drain has failed", "error", err)
		}
		if !ours && b.ctx.Err() == nil {
			m.fault("goes down")
		}
		b.stopK3s(units.K3sServer, "a reboot")
		b.stopK3s(units.K3sAgent, "a reboot")
		_ = command.StopContainers(b.ctx, h) // it fails only at a power cut
		if b.ctx.Err() == nil {
			tryboot := bytes.Contains(m.ReadFile(rebootParameter), []byte("tryboot"))
			m.powerOff(false)
			m.set(func() { m.tryboot = tryboot && again })
			if again {
				m.PowerOn()
			}
		}
	}()
}

// services is the host.Services of one process.
type services struct{ *process }

func (s services) Launch(_ context.Context, name string) error {
	switch {
	case s.ctx.Err() != nil:
		return s.ctx.Err()
	case s.boot.shuttingDown.Load():
		return errors.New("the transaction is destructive")
	case isK3s(name):
		s.boot.stopK3s(name, "a restart")
	}
	s.boot.restart(name)
	return nil
}

func (s services) Stop(_ context.Context, name string) error {
	if s.ctx.Err() != nil {
		return s.ctx.Err()
	}
	if isK3s(name) && s.boot.stopK3s(name, "a stop") {
		defer sleep(s.ctx, time.Second)
	}
	s.boot.stop(name)
	return nil
}

func (s services) State(_ context.Context, name string) (host.UnitState, error) {
	switch {
	case !s.boot.runs(name):
		return host.Inactive, s.ctx.Err()
	case isK3s(name) && !s.m.K3s.Ready():
		return "activating", s.ctx.Err()
	}
	return host.Active, s.ctx.Err()
}

// Reboot does not fail for a process that has ended, whose last goroutine would otherwise try for ever.
func (s services) Reboot(context.Context) error {
	if s.ctx.Err() == nil {
		s.boot.reboot(true)
	}
	return nil
}

func (s services) PowerOff(context.Context) error {
	if s.ctx.Err() == nil {
		s.boot.shutDown(true, false)
	}
	return nil
}

func (s services) ShuttingDown(context.Context) (bool, error) { return s.boot.shuttingDown.Load(), nil }
