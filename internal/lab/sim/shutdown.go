//go:build linux

package sim

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/node/command"
	"github.com/prole-image/prole-image/internal/operator"
)

// followPath is the call after which a machine is bound to go down with its cluster, whatever the quorum.
const followPath = "/v1/shutdown/follow"

// PowerOff is `shutdown NODE --yes`.
func (l *Laptop) PowerOff(m *Machine) error {
	return l.Do("shutdown "+m.Name, func(ctx context.Context, op *operator.Operator) error {
		p, err := op.PlanPowerOff(ctx, m.Name, l.rolling())
		if err == nil {
			_, err = op.PowerOff(ctx, p, l.rolling())
		}
		return err
	})
}

// ShutDown is `shutdown --all --yes`.
func (l *Laptop) ShutDown(out io.Writer) error {
	return l.Do("shutdown --all", func(ctx context.Context, op *operator.Operator) error {
		s, err := op.PlanShutdown(ctx, l.rolling())
		if err != nil {
			return err
		}
		return op.ShutDown(ctx, s, l.rolling(), out)
	})
}

// ShutDownCluster is `prole-firstboot shutdown --all` on the machine.
func (m *Machine) ShutDownCluster(out io.Writer) error {
	b := m.get().boot
	if b == nil {
		return errors.New("the machine is off")
	}
	m.log("$ prole-firstboot shutdown --all")
	return command.ShutDownCluster(b.ctx, b.newProcess(b.ctx).host(), out)
}

// powerOnAgain waits for the end of a shutdown, which may outlast its caller, and switches all on in any order.
func (w *World) powerOnAgain(d dice) {
	goingDown := func(m *Machine) bool {
		s, err := m.Status()
		b := m.get().boot
		return b != nil && (b.follows.Load() || b.shuttingDown.Load() || err == nil && s.Step == "shutdown")
	}
	for began := time.Now(); time.Since(began) < time.Hour; {
		time.Sleep(20 * time.Second)
		if !slices.ContainsFunc(w.Machines(), goingDown) {
			break
		}
	}
	for _, m := range w.Machines() {
		if !m.On() {
			m.powerOnAfter(d.upTo(3 * time.Minute))
		}
	}
}
