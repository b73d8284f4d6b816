//go:build linux

// Package firstboot is the resident program of a node. It takes a machine from
// power-on into its cluster, and keeps it there, by running one list of steps
// again and again. Every step is cheap, and writes nothing, once its work is done.
package firstboot

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/trial"
)

// steps is the boot sequence.
var steps = []step{
	{name: "identity", run: (*node).identify},
	{name: "network", run: (*node).connect, lenient: true},
	{name: "announce", run: (*node).announce},
	{name: "cgroups", run: (*node).checkKernel},
	{name: "storage", run: (*node).mount},
	{name: "guard", run: (*node).guard},
	{name: "disk health", run: (*node).checkDisk, lenient: true},
	{name: "clock", run: (*node).setClock},
	{name: "settings", run: (*node).applySettings},
	{name: "tailscale", run: (*node).joinTailnet},
}

// memberSteps follow on a machine that is, or is to be, a member of our cluster.
var memberSteps = []step{
	{name: "discover", run: (*node).discover},
	{name: "enrol", run: (*node).enrol},
	{name: "configure k3s", run: (*node).configure},
	{name: "start", run: (*node).start},
	{name: "watch", run: (*node).watch, probes: true},
	{name: "uncordon", run: (*node).uncordon},
	{name: "unlock", run: (*node).unlockStop},
	{name: "catch up", run: (*node).catchUp},
}

// guestSteps follow instead on one whose k3s has a cluster without us: an external one, or until the machine is adopted.
var guestSteps = []step{
	{name: "configure k3s", run: (*node).configureGuest},
	{name: "start", run: (*node).start},
	{name: "watch", run: (*node).watchGuest, probes: true},
	{name: "uncordon", run: (*node).uncordon},
	{name: "adopt", run: (*node).adopt},
}

// sequence chooses its second half only once the first has read who the node is.
func (n *node) sequence(yield func(step) bool) {
	for _, s := range steps {
		if !yield(s) {
			return
		}
	}
	rest := memberSteps
	if n.guest() {
		rest = guestSteps
	}
	slices.Values(rest)(yield)
}

// ErrRestart asks for the program to be started again, since its files have changed.
var ErrRestart = errors.New("the node's files have changed")

// ending is set once no further pass may run in this process.
type ending int

const (
	restarting ending = iota + 1
	rebooting
)

type step struct {
	name string
	run  func(*node, context.Context) error
	// lenient lets the pass go on after a failure, so that storage is still
	// guarded without a network, and k3s can still clear a full disk.
	lenient bool
	// probes marks the step that asks k3s. What it has learned does not outlive a pass that ends before it.
	probes bool
}

// The pause between passes.
const (
	pauseWaiting = 2 * time.Second
	pauseJoined  = 5 * time.Second
)

// pass runs the steps once, and reports the first failure, which is the root cause.
func (n *node) pass(ctx context.Context) (failed error) {
	var at string
	var probed bool
	for s := range n.sequence {
		if failed == nil {
			n.enter(s.name)
		}
		err := s.run(n, ctx)
		if ctx.Err() != nil || n.ending != 0 {
			return ctx.Err()
		}
		probed = probed || s.probes
		if err != nil && failed == nil {
			at, failed = s.name, err
		}
		if err != nil && !s.lenient {
			break
		}
	}
	if !probed {
		n.health.disconnect()
	}
	n.health.watched = probed
	n.conclude(at, failed)
	return failed
}

// Run looks after the machine until ctx ends.
func Run(ctx context.Context, h host.Host) error {
	n, err := newNode(h)
	if err != nil {
		return err
	}
	defer n.close()
	n.trial, _ = trial.At(n.Root).Read() // for the status; the settings step reports a failure
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	linkChanged, err := h.Network.Watch(ctx)
	if err != nil {
		return err
	}
	served := make(chan error, 1)
	go func() { served <- h.Peers.Serve(ctx, n.server()) }()
	go n.installPackages(ctx)
	go n.installAddons(ctx)

	for {
		pause := pauseJoined
		if n.ending == 0 && n.pass(ctx) != nil {
			pause = pauseWaiting
		}
		if n.ending == restarting {
			time.Sleep(answerDelay)
			return ErrRestart
		}
		select {
		case <-h.After(pause):
		case <-linkChanged:
		case obey := <-n.orders:
			obey(ctx)
		case err := <-served:
			return err
		}
	}
}
