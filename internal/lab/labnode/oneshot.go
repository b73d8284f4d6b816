//go:build linux

package main

import (
	"fmt"
	"os"
	"sync/atomic"

	"github.com/prole-image/prole-image/internal/node/host"
)

// oneShot plays a unit that runs to its end, whatever becomes of the node's program.
type oneShot struct {
	run     func() error
	running atomic.Bool
}

func (u *oneShot) start() {
	u.running.Store(true)
	go func() {
		defer u.running.Store(false)
		fmt.Fprintln(os.Stderr, "labnode: a unit has ended:", u.run())
	}()
}

func (u *oneShot) state() host.UnitState {
	if u.running.Load() {
		return host.Active
	}
	return host.Inactive
}
