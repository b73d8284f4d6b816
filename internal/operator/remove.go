package operator

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const (
	// requestTimeout covers stopping k3s, or taking a member out of etcd.
	requestTimeout = 5 * time.Minute
	// drainTimeout is only a backstop: the node has the config's deadline.
	drainTimeout = 2 * time.Hour
)

// Removal is the removal of one node, as it is put to the operator.
type Removal struct {
	protocol.Removal
	protocol.RemovalPlan
	// Server carries it out. Machine is nil for a node that does not answer as a member.
	Server  protocol.Peer
	Machine *protocol.Peer
}

// PlanRemoval changes nothing.
func (o *Operator) PlanRemoval(ctx context.Context, asked protocol.Removal) (r Removal, err error) {
	peers, err := o.machines(ctx, members(o.Lock.ClusterID, func(m protocol.Member) bool {
		return isServer(m) || m.Name == asked.Name
	}))
	if err != nil {
		return r, err
	}
	server, err := o.serverAmong(peers)
	if err != nil {
		return r, err
	}
	c := cluster{id: server.Holder.ClusterID, peers: peers}
	servers := c.serving()
	if i := slices.IndexFunc(servers, func(p protocol.Peer) bool { return p.Holder.Name != asked.Name }); i >= 0 {
		server = servers[i]
	}
	r = Removal{Removal: asked, Server: server, Machine: c.machine(asked.Name)}
	r.RemovalPlan, err = protocol.PlanRemoval.Call(ctx, o.Credential, server, asked)
	if err != nil {
		return r, err
	}
	if r.Server.Holder.Name == asked.Name {
		return r, hint.With(fmt.Errorf("no server but %s answers here", asked.Name), "name another with --peer ADDRESS")
	}
	return r, nil
}

// Remove carries a removal out, and tells each stage as it begins. It can be run again after a failure.
func (o *Operator) Remove(ctx context.Context, r Removal, tell func(string)) (err error) {
	if r.Machine != nil {
		if err := o.drain(ctx, r, tell); err != nil {
			return err
		}
	}
	r.RemovalPlan, err = protocol.BeginRemoval.Call(ctx, o.Credential, r.Server, r.Removal)
	if err != nil {
		return err
	}
	// Leaving gives the pods that are left their grace periods, in up to three rounds.
	ctx, cancel := context.WithTimeout(ctx, 2*requestTimeout+3*o.Project.Config.Drain.Timeout)
	defer cancel()
	// The machine is barred already, so one that cannot be told leaves by itself when it next checks in.
	request := func(e protocol.Endpoint[protocol.None, protocol.None], stage string) {
		if r.Machine == nil {
			return
		}
		tell(stage + " " + r.Name)
		if _, err := e.Call(ctx, o.Credential, *r.Machine, protocol.None{}); err != nil {
			tell(fmt.Sprintf("It will do so by itself, as it could not be told: %v", err))
		}
	}
	if !r.Needed {
		request(protocol.StopK3s, "Stopping k3s on")
	}
	tell("Taking " + r.Name + " out of the cluster")
	if _, err := protocol.FinishRemoval.Call(ctx, o.Credential, r.Server, r.Removal); err != nil {
		next := "the removal is not finished; run `prole-image remove %[1]s` again"
		if r.Machine != nil && r.Role == config.RoleServer && !r.Needed {
			next += ". If no server is up now, etcd needs its vote: first run `prole-image reboot %[1]s`"
		}
		return hint.With(err, next, r.Name)
	}
	// Only now: while it was a member, a reboot could still have given its vote back.
	request(protocol.Leave, "Ending the membership on")
	return nil
}

func (o *Operator) drain(ctx context.Context, r Removal, tell func(string)) error {
	tell("Draining " + r.Name)
	_, err := protocol.Drain.CallWithin(ctx, drainTimeout, o.Credential, *r.Machine, protocol.None{})
	if err != nil && r.Force {
		tell(fmt.Sprintf("Going on by force: %v", err))
		return nil
	}
	return hint.With(err, "%s is still a member, and cordoned; "+
		"make room for its pods and run this again, or add --force to end them", r.Name)
}
