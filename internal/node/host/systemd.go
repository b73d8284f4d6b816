//go:build linux

package host

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/coreos/go-systemd/v22/dbus"

	"github.com/prole-image/prole-image/units"
)

// jobTimeout is above systemd's own 90 s for stopping or mounting.
const jobTimeout = 2 * time.Minute

// UnitState is a unit's ActiveState. There are more than those named here, on the way from one to another.
type UnitState string

const (
	Active   UnitState = "active"
	Inactive UnitState = "inactive"
	Failed   UnitState = "failed"
)

func (s UnitState) Stopped() bool { return s == Inactive || s == Failed }

// systemd drives the service manager over its private socket, which works
// before the D-Bus daemon has started and after it has stopped.
type systemd struct {
	mu   sync.Mutex
	conn *dbus.Conn
	// updates is nil until watch.
	updates chan *dbus.PropertiesUpdate
}

// watched are the units whose state a step waits for.
var watched = []string{units.K3sServer, units.K3sAgent, units.Tailscaled, units.Update}

// watch calls changed when one of those has another state. It is called before any other method.
func (m *systemd) watch(ctx context.Context, changed func()) {
	m.updates = make(chan *dbus.PropertiesUpdate, 64)
	go func() {
		for states := map[string]string{}; ; {
			select {
			case <-ctx.Done():
				return
			case u := <-m.updates:
				state, _ := u.Changed["ActiveState"].Value().(string)
				if slices.Contains(watched, u.UnitName) && state != states[u.UnitName] {
					states[u.UnitName] = state
					changed()
				}
			}
		}
	}()
	_, _ = m.connect() // the next call tries again, and reports a failure
}

// connect dials again after systemd has been restarted, as an upgrade does.
func (m *systemd) connect() (*dbus.Conn, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.conn != nil && m.conn.Connected() {
		return m.conn, nil
	}
	if m.conn != nil {
		m.conn.Close()
	}
	// The context would bound the connection's life, not the dialling.
	conn, err := dbus.NewSystemdConnectionContext(context.Background())
	m.conn = conn
	if err != nil {
		return nil, fmt.Errorf("connect to systemd: %w", err)
	}
	// On its private socket, systemd sends its signals unasked.
	conn.SetPropertiesSubscriber(m.updates, nil)
	return conn, nil
}

type job func(*dbus.Conn, context.Context, string, string, chan<- string) (int, error)

// run queues a job, and waits for its result if done is not nil.
func (m *systemd) run(ctx context.Context, verb string, queue job, unit, mode string, done chan string) error {
	conn, err := m.connect()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, jobTimeout)
	defer cancel()
	if _, err := queue(conn, ctx, unit, mode, done); err != nil {
		return fmt.Errorf("%s %s: %w", verb, unit, err)
	}
	if done == nil {
		return nil
	}
	select {
	case <-ctx.Done():
		return fmt.Errorf("%s %s: %w", verb, unit, ctx.Err())
	case result := <-done:
		if result != "done" {
			return fmt.Errorf("%s %s: the job ended as %q", verb, unit, result)
		}
		return nil
	}
}

// Start starts a unit and waits for it.
func (m *systemd) Start(ctx context.Context, unit string) error {
	return m.run(ctx, "start", (*dbus.Conn).StartUnitContext, unit, "replace", make(chan string, 1))
}

// Stop stops a unit and waits for it.
func (m *systemd) Stop(ctx context.Context, unit string) error {
	return m.run(ctx, "stop", (*dbus.Conn).StopUnitContext, unit, "replace", make(chan string, 1))
}

// Launch starts a unit, or restarts it if it runs, and does not wait: k3s may take for ever.
func (m *systemd) Launch(ctx context.Context, unit string) error {
	return m.run(ctx, "start", (*dbus.Conn).RestartUnitContext, unit, "replace", nil)
}

func (m *systemd) Reboot(ctx context.Context) error {
	return m.run(ctx, "start", (*dbus.Conn).StartUnitContext, "reboot.target", "replace-irreversibly", nil)
}

// PowerOff begins an orderly shutdown.
func (m *systemd) PowerOff(ctx context.Context) error {
	return m.run(ctx, "start", (*dbus.Conn).StartUnitContext, "poweroff.target", "replace-irreversibly", nil)
}

// State returns a unit's ActiveState, such as active, activating or inactive.
func (m *systemd) State(ctx context.Context, unit string) (UnitState, error) {
	conn, err := m.connect()
	if err != nil {
		return "", err
	}
	p, err := conn.GetUnitPropertyContext(ctx, unit, "ActiveState")
	if err != nil {
		return "", fmt.Errorf("ask about %s: %w", unit, err)
	}
	return UnitState(strings.Trim(p.Value.String(), `"`)), nil
}

func (m *systemd) ShuttingDown(ctx context.Context) (bool, error) {
	conn, err := m.connect()
	if err != nil {
		return false, err
	}
	p, err := conn.SystemStateContext(ctx)
	if err != nil {
		return false, fmt.Errorf("ask for the system's state: %w", err)
	}
	return p.Value.String() == `"stopping"`, nil
}
