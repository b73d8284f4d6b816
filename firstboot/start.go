//go:build linux

package firstboot

import (
	"context"
	"errors"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/units"
)

// launchedWith holds the digest of the config that k3s was started with in this boot.
const launchedWith = paths.RunDir + "/k3s-config"

// mayStart keeps k3s from starting where it would silently found a cluster of its own.
func (n *node) mayStart(role config.Role) error {
	switch {
	case n.guest() && n.role() == role && (role == config.RoleAgent || n.k3s.HasDatastore()):
		return nil
	case n.member == nil:
		return errors.New("this machine has not enrolled yet")
	case n.member.Restoring:
		return errors.New("a backup is being restored")
	case !n.member.Leaving.IsZero():
		return errors.New("this machine is leaving its cluster")
	case n.cred.Role != role:
		return errors.New("this machine's role is " + string(n.cred.Role))
	case role == config.RoleAgent:
		return nil
	case n.k3s.Tokens().Read().Token == "":
		return reason.TokenDrift.Errorf("The token file is missing or empty; /var/lib/rancher/k3s/server/token has the token.")
	case n.k3s.Etcd().Left():
		return reason.DatastoreLost.Errorf("It was taken out of etcd, and must hear from another server first.")
	case !n.k3s.HasDatastore() && n.member.URL == "" && !n.member.Founding:
		return &reason.Blocked{Code: reason.DatastoreLost}
	}
	return n.k3s.Tokens().CheckDrift()
}

// start starts k3s, and restarts it only when its config has changed. A k3s
// that someone stopped by hand, as for a restore, is left stopped.
func (n *node) start(ctx context.Context) error {
	if n.read(launchedWith) == n.digest {
		n.health.restartRefused, n.health.undone = nil, false
		return nil
	}
	if !n.mayRestart(ctx) {
		return nil
	}
	if err := n.launch(ctx); err != nil {
		return err
	}
	_, err := atomicfile.Write(n.path(launchedWith), []byte(n.digest), 0o600)
	return err
}

// mayRestart is for a working server whose config has changed without `apply`, as
// that of every server does at once when the LAN gets a new IPv6 prefix.
func (n *node) mayRestart(ctx context.Context) bool {
	h := &n.health
	switch {
	// A lone server that is about to move into etcd has none to ask yet.
	case n.read(launchedWith) == "" || !n.k3s.Etcd().Exists() || n.guest():
		return true
	// The lock that was taken for a change covers its trial and its undoing.
	case h.desk == nil && (n.trial != nil || h.undone):
		return true
	// The program has just started, or the link is just back: the next step learns how k3s is.
	case h.desk == nil && !h.watched:
		return false
	case !n.othersCountOnIt(ctx):
		return true
	}
	if h.restartRefused == nil || n.due(h.restartAsked, time.Minute) {
		h.restartRefused, h.restartAsked = n.lockStop(ctx, "a new address"), n.Now()
	}
	return h.restartRefused == nil
}

func (n *node) launch(ctx context.Context) error {
	n.health.disconnect()
	n.health.unwellSince, n.health.unlocked = n.Now(), false
	unit := k3s.Unit(n.role())
	n.Log.Info("starting " + unit)
	return n.Services.Launch(ctx, unit)
}

// stop stops k3s so that the start step will start it again.
func (n *node) stop(ctx context.Context, units ...string) error {
	if _, err := atomicfile.Write(n.path(launchedWith), nil, 0o600); err != nil {
		return err
	}
	for _, unit := range units {
		if err := n.Services.Stop(ctx, unit); err != nil {
			return err
		}
	}
	return nil
}

// stopServer stops k3s until the start step, and says at once that this server does not serve.
func (n *node) stopServer(ctx context.Context) error {
	n.health.disconnect()
	n.progress = progress{state: protocol.StateStarting, step: "start"}
	n.publish()
	return n.stop(ctx, units.K3sServer)
}

// stopWorkloads stops k3s in either role, then the containers that it leaves, and then the units they needed.
func (n *node) stopWorkloads(ctx context.Context, others ...string) error {
	return errors.Join(n.stop(ctx, units.K3sServer, units.K3sAgent), n.stopPods(ctx), n.stop(ctx, others...))
}
