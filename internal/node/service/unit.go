//go:build linux

package service

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/network"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/units"
)

const (
	// launchedWith holds the digest of the config that k3s was started with in this boot.
	launchedWith = paths.RunDir + "/k3s-config"
	// stopTimeout is for one unit, and for each group of pods beside its grace period.
	stopTimeout = 3 * time.Minute
)

type Unit struct {
	*K3s
	// undone is true from the undoing of a change until k3s runs with its former config.
	undone bool
	// refused says why k3s could not be restarted when that was last asked.
	refused error
	asked   time.Time
}

func (u *Unit) Name() string { return k3s.Unit(u.Machine.Role()) }

// Launched reports whether k3s has been started in this boot, and is not to be started anew.
func (u *Unit) Launched() bool { return u.Host.Read(launchedWith) != "" }

// RestartLater has the start step restart k3s, whatever its config.
func RestartLater(h host.Host) error { return h.Write(launchedWith, nil, 0o600) }

// MayStart keeps k3s from starting where it would silently start a cluster of its own.
func (u *Unit) MayStart(role config.Role) error {
	member, own := u.State.Member(), u.Machine.Role()
	switch {
	case u.State.Mode() != state.Ours && own == role && (role == config.RoleAgent || u.Files.HasDatastore()):
		return nil
	case !u.State.Enrolled():
		return errors.New("this machine has not enrolled yet")
	case member.Restoring:
		return errors.New("a backup is being restored")
	case member.Recovering != nil:
		return errors.New("the cluster is being recovered")
	case !member.Leaving.IsZero():
		return errors.New("this machine is leaving its cluster")
	case own != role:
		return errors.New("this machine's role is " + string(own))
	case role == config.RoleAgent:
		return nil
	case u.Files.Tokens().Read().Token == "":
		return reason.TokenDrift.Errorf(
			"The token file is missing or empty; /var/lib/rancher/k3s/server/token has the token.")
	case u.Files.Etcd().Left():
		return reason.DatastoreLost.Errorf("It was taken out of etcd, and must hear from another server first.")
	case !u.Files.HasDatastore() && member.URL == "" && !member.Initialising:
		return &reason.Blocked{Code: reason.DatastoreLost}
	}
	return u.Files.Tokens().CheckDrift()
}

// Check reports what the guard would refuse, other than a restore that a later step finishes.
func (u *Unit) Check(context.Context) error {
	if u.State.Member().Restoring {
		return nil
	}
	return u.MayStart(u.Machine.Role())
}

// TrialEnded tells whether a change was undone, so that its lock still covers a restart.
func (u *Unit) TrialEnded(undone bool) { u.undone = undone }

// Start starts k3s, and restarts it only when its config has changed. A k3s that someone stopped by hand is left so.
func (u *Unit) Start(ctx context.Context, onTrial bool) error {
	if u.Host.Read(launchedWith) == u.Config.digest {
		u.refused, u.undone = nil, false
		return nil
	}
	granted := u.askToRestart(ctx, onTrial)
	if !granted {
		return nil
	}
	if err := u.launch(ctx); err != nil {
		return err
	}
	return u.Host.Write(launchedWith, []byte(u.Config.digest), 0o600)
}

// askToRestart is for a working server whose config has changed without `apply`, as
// that of every server does at once when the LAN gets a new IPv6 prefix.
func (u *Unit) askToRestart(ctx context.Context, onTrial bool) bool {
	switch serving := u.API.Admit() != nil; {
	// A lone server that is about to move into etcd has none to ask yet.
	case !u.Launched() || !u.Files.Etcd().Exists() || u.State.Mode() != state.Ours:
		return true
	// The lock that was taken for a change covers its trial and its undoing.
	case !serving && (onTrial || u.undone):
		return true
	// The program has just started, or the link is just back: the next step learns how k3s is.
	case !serving && !u.API.watched:
		return false
	case !u.Lock.needed(ctx):
		return true
	}
	if u.refused == nil || u.Host.Due(u.asked, time.Minute) {
		u.refused, u.asked = u.Lock.Take(ctx, "a new address"), u.Host.Monotonic()
	}
	return u.refused == nil
}

func (u *Unit) launch(ctx context.Context) error {
	u.API.Disconnect()
	u.Health.failingSince, u.Lock.released = u.Host.Monotonic(), false
	u.Host.Log.Info("starting " + u.Name())
	return u.Host.Services.Launch(ctx, u.Name())
}

// StopByHand stops k3s as its owner would, so that no step starts it again.
func (u *Unit) StopByHand(ctx context.Context) error { return u.stopUnits(ctx, u.Name()) }

// Stop stops units so that the start step will start k3s again. Containers run on.
func (u *Unit) Stop(ctx context.Context, names ...string) error {
	if err := RestartLater(u.Host); err != nil {
		return err
	}
	return u.stopUnits(ctx, names...)
}

func (u *Unit) stopUnits(ctx context.Context, names ...string) error {
	u.API.Disconnect()
	for _, name := range names {
		stop := func(ctx context.Context) error { return u.Host.Services.Stop(ctx, name) }
		if err := u.Loop.Await(ctx, "stopping "+name, stopTimeout, stop); err != nil {
			return err
		}
	}
	return nil
}

// stopServer stops k3s until the start step, and says so at once.
func (u *Unit) stopServer(ctx context.Context) error {
	u.Loop.BackTo("start")
	return u.Stop(ctx, units.K3sServer)
}

// StopWorkloads stops k3s in either role, and then the containers that it leaves.
func (u *Unit) StopWorkloads(ctx context.Context) error {
	return errors.Join(u.Stop(ctx, units.K3sServer, units.K3sAgent), u.StopPods(ctx))
}

// StopPods stops the containers that a stopped k3s has left, each within its grace period.
func (u *Unit) StopPods(ctx context.Context) error { return u.StopPodsInSteps(ctx, nil) }

// StopPodsInSteps is StopPods with a wait, in another goroutine, before the pods that may serve storage or the network.
// There is none if the pods cannot be told apart.
func (u *Unit) StopPodsInSteps(ctx context.Context, afterWorkloads func()) error {
	dataDir, grace := u.Host.Path(cmp.Or(u.Files.DataDir, k3s.DefaultDataDir)), u.State.Manifest.Drain.Timeout
	// Once begun it is finished, since an early end would kill what is still saving.
	err := u.Loop.Await(context.WithoutCancel(ctx), "stopping its pods", 8*(grace+stopTimeout),
		func(ctx context.Context) error { return u.Host.StopPods(ctx, dataDir, grace, afterWorkloads) })
	// A kube-vip that did not end cleanly leaves its address, and another server takes that too.
	if vip, _ := netip.ParseAddr(u.Host.Read(vipFile)); vip.IsValid() {
		err = errors.Join(err, network.DropVirtual(vip))
	}
	return err
}

// StopToMove is a planned stop of k3s and its pods. It leaves it to the start step to bring them back.
func (u *Unit) StopToMove(ctx context.Context) error {
	unit, err := u.Host.Services.State(ctx, u.Name())
	if err == nil && unit == host.Active {
		err = u.Lock.Take(ctx, "a move of its data")
	}
	if err != nil {
		return err
	}
	u.Loop.BackTo("storage")
	return u.StopWorkloads(ctx)
}
