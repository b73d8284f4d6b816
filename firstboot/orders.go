//go:build linux

package firstboot

import (
	"context"
	"errors"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/units"
)

// answerDelay lets the answer leave before the listener is stopped.
const answerDelay = 500 * time.Millisecond

// How long an order may hold up the steps, beside the time for which pods are drained and then stopped.
const (
	orderTimeout = 30 * time.Minute
	// installTimeout is for a full data disk that goes to a slow stick and back.
	installTimeout = 12 * time.Hour
)

// An order is work of the operator's that runs between two passes, where it may touch the node.
type order func(context.Context)

// obey has f run as an order. Once it has begun it is finished, even if the caller hangs up.
func (n *node) obey(ctx context.Context, f func(context.Context) error) error {
	return n.obeyWithin(ctx, orderTimeout, f)
}

func (n *node) obeyWithin(ctx context.Context, timeout time.Duration, f func(context.Context) error) error {
	done := make(chan error, 1)
	select {
	case n.orders <- func(ctx context.Context) {
		if n.ending != 0 {
			done <- errors.New("the machine is rebooting")
			return
		}
		ctx, cancel := context.WithTimeout(ctx, timeout+4*n.manifest.Drain.Timeout)
		defer cancel()
		err := f(ctx)
		n.publish() // the caller's next look must see what was done
		done <- err
	}:
		return <-done
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (n *node) serveOrders(s *protocol.Server) {
	protocol.InitCluster.Handle(s, func(ctx context.Context, _ caller, f protocol.InitRequest) (founded protocol.InitResponse, err error) {
		err = n.obey(ctx, func(ctx context.Context) error {
			err := n.refound(ctx, f)
			founded.ClusterID = n.clusterID()
			return err
		})
		return founded, err
	})
	protocol.Drain.Handle(s, func(ctx context.Context, c caller, _ none) (none, error) {
		n.Log.Info("an operator drains this node", "operator", c.Name)
		return none{}, drainIfRunning(ctx, n.Host, n.view.Load().cred.Role)
	})
	protocol.StopK3s.Handle(s, func(ctx context.Context, c caller, _ none) (none, error) {
		n.Log.Warn("an operator stops k3s", "operator", c.Name)
		return none{}, n.obey(ctx, func(ctx context.Context) error {
			n.health.disconnect()
			return n.Services.Stop(ctx, k3s.Unit(n.role()))
		})
	})
	protocol.Leave.Handle(s, func(ctx context.Context, c caller, _ none) (none, error) {
		return none{}, n.obey(ctx, func(ctx context.Context) error {
			if n.member == nil {
				return nil
			}
			if !n.guarded {
				return errNoStorage
			}
			return n.leave(ctx, "the operator "+c.Name+" removes it")
		})
	})
	protocol.Reboot.Handle(s, func(ctx context.Context, c caller, _ none) (none, error) {
		n.Log.Info("an operator reboots this machine", "operator", c.Name)
		n.rebootSoon(ctx)
		return none{}, nil
	})
	protocol.Install.Handle(s, func(ctx context.Context, c caller, claim protocol.Claim) (none, error) {
		n.Log.Warn("an operator moves the system to another disk", "operator", c.Name, "disk", claim.Disk)
		install := func(ctx context.Context) error { return n.moveTo(ctx, claim) }
		return none{}, n.obeyWithin(ctx, installTimeout, install)
	})
}

// rebootSoon asks until systemd has taken the order, since no pass may run before then.
func (n *node) rebootSoon(ctx context.Context) {
	n.rebootOrdered.Store(true)
	ctx = context.WithoutCancel(ctx)
	go func() {
		for pause := answerDelay; ; pause = min(2*pause, time.Minute) {
			time.Sleep(pause)
			err := n.Services.Reboot(ctx)
			if err == nil {
				return
			}
			n.Log.Error("cannot reboot", "error", err)
		}
	}()
}

// moveTo installs the system on a disk, and reboots into that.
func (n *node) moveTo(ctx context.Context, claim protocol.Claim) error {
	if n.trial != nil {
		return errOnTrial
	}
	err := n.disks.Install(ctx, claim.Disk, claim.Fingerprint, n.manifest.Boot, func() error {
		// The steps lift this cordon, and run again in this boot only if the install fails.
		if err := drainIfRunningAs(ctx, n.Host, n.role(), "-install"); err != nil {
			n.Log.Warn("the drain has not finished", "error", err)
		}
		n.health.disconnect()
		n.progress, n.guarded = progress{state: protocol.StateStarting, step: "install"}, false
		n.publish()
		if n.usesTailnet() {
			return n.stopWorkloads(ctx, units.Tailscaled)
		}
		return n.stopWorkloads(ctx)
	})
	if err != nil {
		n.Log.Error("the install has failed", "error", err)
		return err
	}
	n.ending = rebooting
	n.rebootSoon(ctx)
	return nil
}

// drainIfRunning passes over a node that has no API to ask, and no kubelet to end its pods.
func drainIfRunning(ctx context.Context, h host.Host, role config.Role) error {
	return drainIfRunningAs(ctx, h, role, "")
}

func drainIfRunningAs(ctx context.Context, h host.Host, role config.Role, suffix string) error {
	if state, err := h.Services.State(ctx, k3s.Unit(role)); state != host.Active {
		return err
	}
	return drainAs(ctx, h, suffix)
}

var errNoStorage = errors.New("the machine's storage is not ready; `prole-image status` says why")
