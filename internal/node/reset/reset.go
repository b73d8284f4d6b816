//go:build linux

// Package reset takes k3s's state off a machine, and if asked, k3s and us too.
// It does not talk to the cluster. The caller has stopped k3s, its containers
// and the resident service before Apply.
//
// The order is what makes an interruption safe. The identity is copied aside
// before the datastore follows it. The token goes next, and no server starts
// without one. The membership goes last, and no member starts a cluster.
package reset

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/program"
)

type Options struct {
	// Uninstall also removes k3s and us.
	Uninstall bool
	// EraseData deletes what would otherwise be kept or set aside.
	EraseData bool
}

// Machine is the system to reset. Whatever Root is, the links and the firewall
// are those of this process's network namespace.
type Machine struct {
	// Root is "/" on a node.
	Root string
	Run  program.Runner
	Now  func() time.Time
}

// BusyError is the result of a reset that did all its work, except to take away these mounts.
type BusyError struct{ Mounts []string }

func (e *BusyError) Error() string {
	return "the reset is done, but these are in use and stay mounted with all their files: " +
		strings.Join(e.Mounts, ", ")
}

type job struct {
	*layout
	// busy lists the mounts that could not be unmounted.
	busy []string
}

// run gives a program longer than iptables waits for its lock, and than systemd waits for a unit to stop.
func (m Machine) run(ctx context.Context, name string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	return m.Run(ctx, name, args...)
}

// Apply resets the machine. After an interruption at any point it can be run again.
func (m Machine) Apply(ctx context.Context, opts Options) error {
	found, err := m.look(opts)
	if err != nil {
		return err
	}
	j := &job{layout: found}
	steps := []func(context.Context) error{
		j.setAside, j.unmountWorkloads, deleteLinks,
		j.clearFirewall, // while k3s's own iptables is still there
		j.deleteState,
	}
	if opts.Uninstall {
		// A service that came back to a machine with no membership would enrol it again.
		steps = append(steps, j.disableUnits, j.forget)
		// The data disk and the required mounts stay in place until the next boot.
		steps = append(steps, j.removeTailscale, j.unlockMountPoints, j.unmountBinds, j.removeUnits, j.removePrograms)
	} else {
		steps = append(steps, j.restoreSettings, j.forget)
	}
	for _, step := range steps {
		if err := step(ctx); err != nil {
			return orHint(fmt.Errorf("the reset is unfinished: %w", err),
				"run it again; it goes on from where it stopped")
		}
	}
	if len(j.busy) > 0 {
		return hint.With(&BusyError{j.busy}, "`fuser -vm PATH` shows what uses one; a reboot takes them away")
	}
	return nil
}

// orHint gives err a next step unless it has one.
func orHint(err error, next string) error {
	if hint.Next(err) != "" {
		return err
	}
	return hint.With(err, "%s", next)
}
