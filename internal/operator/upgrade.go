package operator

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// Upgrade starts an upgrade at a server and follows it to its end. It fails when no node has moved for how.Timeout.
// begun is called once a node runs the version, from which there is no way back.
func (o *Operator) Upgrade(ctx context.Context, server protocol.Peer, version string, how Rolling, begun func()) error {
	start := func(ctx context.Context) (protocol.UpgradePlan, error) {
		return protocol.StartUpgrade.Call(ctx, o.Credential, server, protocol.Upgrade{Version: version})
	}
	plan, err := start(ctx)
	if err != nil {
		return err
	}
	stuck := func(err error) error {
		return hint.With(err, "see `kubectl -n %[1]s get pods,jobs,plans`; run this again to go on, "+
			"or stop it with `kubectl -n %[1]s delete plans prole-servers prole-agents`", plan.Namespace)
	}
	if plan.Waiting != "" {
		how.Tell("Waiting, as " + plan.Waiting)
		if err := until(ctx, how.Timeout, func(ctx context.Context) error {
			again, err := start(ctx)
			if err == nil && again.Waiting != "" {
				return errors.New(again.Waiting)
			}
			return err
		}); err != nil {
			return stuck(fmt.Errorf("no upgrade has begun after %v: %w", how.Timeout, err))
		}
	}
	how.Tell("Upgrading the servers, and then the agents, one at a time")
	var done []string
	for left := []string{""}; len(left) > 0; {
		if err := until(ctx, how.Timeout, func(ctx context.Context) error {
			c, err := o.lookFor(ctx, server.Holder.ClusterID, noMember)
			if err != nil {
				return err // the server that is asked restarts too
			}
			had := len(done)
			left = nil
			for _, m := range c.members {
				if m.K3sVersion != version || !m.Ready {
					left = append(left, m.Name)
				} else if !slices.Contains(done, m.Name) {
					done = append(done, m.Name)
					how.Tell(fmt.Sprintf("%s runs %s (%d of %d)", m.Name, version, len(done), len(c.members)))
				}
			}
			if had == 0 && len(done) > 0 {
				begun()
			}
			if len(done) == had && len(left) > 0 {
				return fmt.Errorf("still to go: %s", strings.Join(left, ", "))
			}
			return nil
		}); err != nil {
			return stuck(fmt.Errorf("no node has moved for %v; %w", how.Timeout, err))
		}
	}
	return nil
}

// PinK3s has later builds use a release that the cluster runs, unless they would use a newer one anyway.
func (o *Operator) PinK3s(running k3srelease.Version) (pinned bool, _ error) {
	asked := o.Project.Config.K3s.Version
	next := o.Lock.K3s.For(asked)
	if k3srelease.IsChannel(next) {
		minor, _, _ := strings.Cut(next, "-")
		next = minor + ".0+k3s0" // no version, for a channel such as stable
	}
	if v, err := k3srelease.ParseVersion(next); err == nil && v.Compare(running) >= 0 {
		return false, nil
	}
	o.Lock.K3s = lock.Release{Asked: asked, Version: running.String()}
	return true, o.Lock.Save()
}
