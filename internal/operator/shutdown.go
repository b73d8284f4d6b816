package operator

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// canPowerOff fails for a machine whose release cannot.
func (o *Operator) canPowerOff(ctx context.Context, p protocol.Peer) error {
	_, err := protocol.PowerOff.Call(ctx, o.Credential, p, protocol.PowerOffRequest{DryRun: true})
	if errors.Is(err, protocol.ErrUnknownCall) {
		return hint.With(fmt.Errorf("nothing was shut down, as %s has an older release", p.Hello.Name),
			"run `prole-image apply` first")
	}
	return nil // one that has just gone silent is dealt with as any other
}

// PlanPowerOff finds one machine, and reports why it may not be powered off now. It changes nothing.
func (o *Operator) PlanPowerOff(ctx context.Context, name string, how Rolling) (protocol.Peer, error) {
	p, err := o.Machine(ctx, name)
	if err != nil {
		return p, err
	}
	if err := o.canPowerOff(ctx, p); err != nil {
		return p, err
	}
	_, err = awaitLock(ctx, how, func() (bool, error) {
		return o.lockStop(ctx, p, protocol.Stop{DryRun: true, Force: how.Force})
	})
	return p, err
}

// PowerOff drains one machine and powers it off. The lock ends once its k3s has stopped, which etcd itself then shows.
func (o *Operator) PowerOff(ctx context.Context, p protocol.Peer, how Rolling) (warnings []string, _ error) {
	// The drain, and the three groups of pods that it leaves.
	within := 4 * protocol.StopPodsWithin(o.Project.Config.Drain.Timeout)
	t := task{
		peer: p, why: "a shutdown", down: within,
		begin: func(ctx context.Context) error {
			how.Tell("Draining " + p.Hello.Name)
			progress, err := protocol.PowerOff.CallWithin(ctx, within, o.Credential, p, protocol.PowerOffRequest{})
			warnings = progress.Warnings
			if err != nil {
				return hint.With(fmt.Errorf("power off %s: %w", p.Hello.Name, err), seeStatus)
			}
			return nil
		},
		await: func(context.Context) error { return nil },
	}
	// No other server could take the only one's lock, nor hear of its end.
	if c, err := o.lookFor(ctx, p.Hello.ClusterID, noMember); err == nil && !slices.ContainsFunc(c.members,
		func(m protocol.Member) bool { return m.Role == config.RoleServer && m.Name != p.Hello.Name }) {
		t.down = 0
	}
	err := o.do(ctx, how, t)
	return warnings, err
}

// Shutdown is that of a cluster, as it is put to the operator.
type Shutdown struct {
	Leader protocol.Peer
	// Machines are those that answer, and Silent the members that do not.
	Machines []protocol.Peer
	Silent   []string
}

// PlanShutdown changes nothing. It needs no quorum, only a server that answers.
func (o *Operator) PlanShutdown(ctx context.Context, how Rolling) (s Shutdown, _ error) {
	found, err := o.search(ctx, wholeCluster)
	if err != nil {
		return s, err
	}
	s.Leader, err = o.serverAmong(found.peers)
	if err != nil {
		id := o.Lock.ClusterID
		if all := protocol.Clusters(found.peers); id == "" && len(all) == 1 {
			id = all[0]
		}
		i := slices.IndexFunc(found.peers, func(p protocol.Peer) bool {
			return p.Holder.IsServer() && p.Holder.ClusterID == id
		})
		if i < 0 {
			return s, hint.With(err, "%s; or shut the machines down by name", hint.Next(err))
		}
		s.Leader = found.peers[i]
	}
	id := s.Leader.Holder.ClusterID
	s.Machines = slices.DeleteFunc(found.peers, func(p protocol.Peer) bool { return p.Hello.ClusterID != id })
	for _, m := range found.rosters[id].members {
		if !slices.ContainsFunc(s.Machines, func(p protocol.Peer) bool { return p.Hello.Name == m.Name }) {
			s.Silent = append(s.Silent, m.Name)
		}
	}
	for i, err := range each(s.Machines, func(p protocol.Peer) error { return o.canPowerOff(ctx, p) }) {
		if err != nil && (!how.Force || s.Machines[i].Holder == s.Leader.Holder) {
			return s, err
		}
	}
	return s, nil
}

// ShutDown has a server lead the shutdown, and copies its report to out. Once that has begun, it needs no operator.
func (o *Operator) ShutDown(ctx context.Context, s Shutdown, how Rolling, out io.Writer) error {
	request := protocol.ClusterShutdown{Force: how.Force}
	for _, p := range s.Machines {
		request.Known = append(request.Known, p.Addr.String())
	}
	// Above the sum of the leader's own limits.
	ctx, cancel := context.WithTimeout(ctx, 6*protocol.StopPodsWithin(o.Project.Config.Drain.Timeout)+5*time.Minute)
	defer cancel()
	lines, err := protocol.ShutDownCluster.Open(ctx, o.Credential, s.Leader, request)
	if err == nil {
		defer lines.Close()
		err = protocol.CopyLines(out, lines)
	}
	return hint.With(err, "see which machines still answer with `prole-image status`")
}
