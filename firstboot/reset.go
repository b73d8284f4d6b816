//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/reset"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/units"
)

// leaveTimeout covers taking a member out of etcd.
const leaveTimeout = 5 * time.Minute

// Resetting says how far a reset goes.
type Resetting struct {
	reset.Options
	// Force goes on where the cluster cannot be left safely, and then leaves its records as they are.
	Force bool
	// Out gets the list of what will happen.
	Out io.Writer
	// Confirm is asked after that. It is nil for a dry run.
	Confirm func() error
}

// Reset takes the machine out of its cluster, and clears it of k3s's state.
func Reset(ctx context.Context, h host.Host, r Resetting) error {
	local := reset.Machine{Root: h.Root, Run: h.Run, Now: h.Now}
	plan, err := local.Plan(ctx, r.Options)
	if err != nil {
		return err
	}
	var server *protocol.Peer
	n, err := newNode(h)
	// An uninstall that was interrupted at its very end has no node left.
	if remnant := r.Uninstall && errors.Is(err, fs.ErrNotExist); !remnant {
		if err == nil && cmp.Or(n.k3s.DataDir, k3s.DefaultDataDir) != k3s.DefaultDataDir {
			err = hint.With(fmt.Errorf("this machine was adopted with its data in %s, which a reset does not clear", n.k3s.DataDir),
				"run `prole-image remove %s`, and then k3s's own uninstall script", n.nodeName())
		}
		if err == nil {
			server, err = n.planExit(ctx, r)
		}
		if err != nil {
			return err
		}
	}
	if fmt.Fprint(r.Out, plan); r.Confirm == nil {
		return nil
	}
	if err := r.Confirm(); err != nil {
		return err
	}
	if n == nil {
		return local.Apply(ctx, r.Options)
	}
	if server != nil {
		if err := n.exit(ctx, *server, r.Force); err != nil && !r.Force {
			return hint.With(err, "nothing has been deleted; run this again, with --force if the drain cannot finish")
		} else if err != nil {
			h.Log.Warn("going on by force; finish with `prole-image remove "+n.cred.Name+"`", "error", err)
		}
	}
	if err := n.stopAll(ctx); err != nil {
		return err
	}
	err = local.Apply(ctx, r.Options)
	if _, busy := errors.AsType[*reset.BusyError](err); err != nil && !busy {
		return err
	}
	if r.Uninstall {
		fmt.Fprintln(r.Out, plan.KeptAt)
		return err
	}
	// Last, since until now the card's word must keep the machine from founding a cluster.
	return errors.Join(err, n.endAdoption(), n.disks.RememberCluster(""))
}

// planExit returns the server by which the cluster will be left, or nil if it will not be told.
func (n *node) planExit(ctx context.Context, r Resetting) (*protocol.Peer, error) {
	if _, err := n.recognise(); err != nil {
		return nil, err
	}
	if err := n.load(); err != nil && !r.Force {
		return nil, hint.With(err, "to reset it without telling its cluster, add --force")
	} else if n.member == nil {
		return nil, nil
	}
	server, err := n.findServer(ctx)
	if err != nil {
		err = errors.New("no other server answers, so this may be the last one, or needed for etcd's quorum")
	} else if _, err = protocol.PlanRemoval.Call(ctx, n.cred, server, protocol.Removal{Name: n.cred.Name}); err == nil {
		fmt.Fprintf(r.Out, "%s will be drained, and leave cluster %.12s.\n", n.cred.Name, n.cred.ClusterID)
		return &server, nil
	}
	if n.isServer() && !r.Force {
		return nil, hint.With(err, "bring the other servers up; or, to reset this one even if the cluster ends with it, add --force")
	}
	fmt.Fprintf(r.Out, "Cluster %.12s will not be told. If it lives on, run `prole-image remove %s`.\n", n.cred.ClusterID, n.cred.Name)
	return nil, nil
}

// exit is the operator's removal, by the node itself.
func (n *node) exit(ctx context.Context, server protocol.Peer, force bool) error {
	if err := drainIfRunning(ctx, n.Host, n.cred.Role); err != nil && !force {
		return err
	} else if err != nil {
		n.Log.Warn("going on by force", "error", err)
	}
	ctx, cancel := context.WithTimeout(ctx, leaveTimeout)
	defer cancel()
	self := protocol.Removal{Name: n.cred.Name}
	plan, err := protocol.BeginRemoval.Call(ctx, n.cred, server, self)
	if err != nil {
		return err
	}
	// Our own service goes in any case, or it would mend what is being taken apart.
	if plan.Needed {
		err = n.Services.Stop(ctx, units.Firstboot)
	} else {
		err = n.stopAll(ctx)
	}
	if err != nil {
		return err
	}
	_, err = protocol.FinishRemoval.Call(ctx, n.cred, server, self)
	return err
}

func (n *node) stopAll(ctx context.Context) error {
	return errors.Join(n.stop(ctx, units.Firstboot, units.K3sServer, units.K3sAgent), n.stopPods(ctx))
}
