//go:build linux

package sim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	auto   = config.RoleAuto
	server = config.RoleServer
	agent  = config.RoleAgent
)

// joined runs a case on a cluster of so many servers, and after them of agents, once all have joined.
func joined(t *testing.T, servers, agents int, script func(*World, []*Machine)) {
	t.Helper()
	t.Parallel()
	Run(t, Setup{Config: Config{Servers: servers}}, func(w *World) {
		roles := slices.Concat(slices.Repeat([]config.Role{auto}, servers), slices.Repeat([]config.Role{agent}, agents))
		all := w.Start(roles...)
		w.AwaitJoined(all...)
		script(w, all)
		w.Settle()
	})
}

func TestEveryCommandWorksOnAHealthyCluster(t *testing.T) {
	for _, servers := range []int{1, 3} {
		t.Run(fmt.Sprint(servers, " servers"), func(t *testing.T) {
			joined(t, servers, 2, func(w *World, all []*Machine) {
				op, last := w.Owner, all[len(all)-1]
				w.Must(op.Apply(func(c *Config) { c.File++ }))
				w.Must(op.Apply(func(c *Config) { c.Setting++ }))
				if op.ApplyBad() == nil {
					w.Failf("a change that ends k3s is confirmed")
				}
				w.Settle()
				w.Must(op.RebootAll())
				w.Must(op.RotateToken())
				w.Must(op.Install(all[0]))
				saved, err := op.Backup()
				w.Must(err)
				w.Must(op.Restore(saved, all[0]))
				w.Settle()
				w.Must(op.Remove(last))
				w.AwaitBlocked(last, reason.Removed)
				w.Must(op.Approve(last))
				w.AwaitJoined(all...)
			})
		})
	}
}

// expect ends the test unless something holds.
func expect(w *World, holds bool, format string, args ...any) {
	if !holds {
		w.Must(fmt.Errorf("expected that "+format, args...))
	}
}

// refused ends the test unless a command has failed with this text.
func refused(w *World, err error, text string) {
	expect(w, err != nil && strings.Contains(err.Error(), text), "a command fails with %q, not with %v", text, err)
}

// interrupted is the owner, who presses Ctrl-C after a while.
func interrupted(w *World, after time.Duration) *Laptop {
	ctx, cancel := context.WithCancel(w.ctx)
	time.AfterFunc(after, cancel)
	return w.Owner.Within(ctx)
}

// count is that of a machine's lines in the trace that hold text.
func count(w *World, m *Machine, text string) (n int) {
	for _, line := range w.Trace() {
		if strings.Fields(line)[1] == m.label && strings.Contains(line, text) {
			n++
		}
	}
	return n
}

func logged(w *World, m *Machine, text string) error {
	if count(w, m, text) == 0 {
		return fmt.Errorf("%s has not logged %q", m, text)
	}
	return nil
}

func awaitWarning(w *World, m *Machine, code reason.Code) {
	w.Await(fmt.Sprintf("%s warns of %s", m, code), awaitLimit, func() error {
		s, err := m.Status()
		if err == nil && !warns(s, code) {
			return errors.New(describe(m, s))
		}
		return err
	})
}
