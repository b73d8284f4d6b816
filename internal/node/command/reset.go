//go:build linux

package command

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
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/units"
)

const leaveTimeout = 5 * time.Minute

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
	k, err := service.New(h)
	if err == nil {
		server, err = r.planLeave(ctx, k)
	}
	// An uninstall that was interrupted at its very end has no node left.
	if remnant := k == nil && r.Uninstall && errors.Is(err, fs.ErrNotExist); err != nil && !remnant {
		return err
	}
	fmt.Fprint(r.Out, plan)
	if r.Confirm == nil {
		return nil
	}
	if err := r.Confirm(); err != nil {
		return err
	}
	if k == nil {
		return local.Apply(ctx, r.Options)
	}
	if server != nil {
		if err := r.leave(ctx, k, *server); err != nil && !r.Force {
			return hint.With(err, "nothing has been deleted; run this again, with --force if the drain cannot finish")
		} else if err != nil {
			h.Log.Warn("going on by force; finish with `prole-image remove "+k.State.NodeName()+"`", "error", err)
		}
	}
	if err := stopAll(ctx, k); err != nil {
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
	// Last, since until now the boot disk's record must keep the machine from starting a cluster.
	return errors.Join(err, k.State.EndAdoption(), k.Machine.Disks().RememberCluster(""))
}

// planLeave returns the server by which the cluster will be left, or nil if it will not be told.
func (r Resetting) planLeave(ctx context.Context, k *service.K3s) (*protocol.Peer, error) {
	if dir := cmp.Or(k.Files.DataDir, k3s.DefaultDataDir); dir != k3s.DefaultDataDir {
		return nil, hint.With(
			fmt.Errorf("this machine was adopted with its data in %s, which a reset does not clear", dir),
			"run `prole-image remove %s`, and then k3s's own uninstall script", k.State.NodeName())
	}
	if err := k.Machine.Recognise(); err != nil {
		return nil, err
	}
	if err := k.State.Load(); err != nil && !r.Force {
		return nil, hint.With(err, "to reset it without telling its cluster, add --force")
	} else if !k.State.Enrolled() {
		return nil, nil
	}
	self := k.State.Credential()
	server, err := k.Uplink.Peers().FindServer(ctx)
	if err == nil {
		_, err = protocol.PlanRemoval.Call(ctx, self, server, protocol.Removal{Name: self.Name})
	} else {
		err = errors.New("no other server answers, so this may be the last one, or needed for etcd's quorum")
	}
	switch {
	case err == nil:
		fmt.Fprintf(r.Out, "%s will be drained, and leave cluster %.12s.\n", self.Name, self.ClusterID)
		return &server, nil
	case self.IsServer() && !r.Force:
		return nil, hint.With(err,
			"bring the other servers up; or, to reset this one even if the cluster ends with it, add --force")
	}
	fmt.Fprintf(r.Out, "Cluster %.12s will not be told. If it lives on, run `prole-image remove %s`.\n",
		self.ClusterID, self.Name)
	return nil, nil
}

// leave is the operator's removal, by the node itself.
func (r Resetting) leave(ctx context.Context, k *service.K3s, server protocol.Peer) error {
	self := k.State.Credential()
	if err := service.DrainIfRunning(ctx, k.Host, self.Role, ""); err != nil && !r.Force {
		return err
	} else if err != nil {
		k.Host.Log.Warn("going on by force", "error", err)
	}
	ctx, cancel := context.WithTimeout(ctx, leaveTimeout)
	defer cancel()
	removal := protocol.Removal{Name: self.Name}
	plan, err := protocol.BeginRemoval.Call(ctx, self, server, removal)
	if err != nil {
		return err
	}
	// Our own service goes in any case, or it would repair what is being taken apart.
	if plan.Needed {
		err = k.Host.Services.Stop(ctx, units.Firstboot)
	} else {
		err = stopAll(ctx, k)
	}
	if err != nil {
		return err
	}
	_, err = protocol.FinishRemoval.Call(ctx, self, server, removal)
	return err
}
