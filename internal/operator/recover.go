package operator

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// RecoveryPlan is a recovery as it is put to the operator.
type RecoveryPlan struct {
	Target protocol.Peer
	// Servers are the cluster's others that answer. They will set their datastores aside, and join anew.
	Servers []string
	// Unheard are the servers whose data could not be compared, each with the cause.
	Unheard []string
	request protocol.Recovery
}

// inspected is a member of the cluster that is to be recovered.
type inspected struct {
	protocol.Peer
	status protocol.Status
	// etcd and err are zero for an agent.
	etcd protocol.EtcdState
	err  error
}

// PlanRecovery changes nothing. It refuses while etcd has a quorum or is about to, and unless node has the newest data
// of the servers that answer.
func (o *Operator) PlanRecovery(ctx context.Context, node string) (r RecoveryPlan, err error) {
	var peers []protocol.Peer
	r.Target, peers, err = o.find(ctx, node, wholeRound)
	if err != nil {
		return r, err
	}
	self := r.Target.Holder
	switch pinned := o.Lock.ClusterID; {
	case !self.IsServer():
		return r, hint.With(fmt.Errorf("%s is no server, or its data disk is missing", node),
			"name a server whose disk is intact; if none is left, use `prole-image restore`")
	case pinned != "" && pinned != self.ClusterID:
		return r, hint.With(fmt.Errorf("%s is of cluster %.12s, and the lock has %.12s", node, self.ClusterID, pinned),
			"name a server of yours; or, to work with that cluster, run `prole-image pin` with this name")
	}
	peers = slices.DeleteFunc(peers, func(p protocol.Peer) bool {
		return p.Holder.Kind != trust.KindNode || p.Holder.ClusterID != self.ClusterID || p.Holder.KeyID == self.KeyID
	})
	peers = slices.Insert(peers, 0, r.Target)
	all := each(peers, func(p protocol.Peer) (m inspected) {
		if p.Holder.IsServer() {
			m.etcd, m.err = protocol.InspectEtcd.CallWithin(ctx, requestTimeout, o.Credential, p, protocol.None{})
		}
		m.Peer, m.status = p, o.statusOf(ctx, p)
		return m
	})
	if err := mayRecover(all); err != nil {
		return r, err
	}
	for _, m := range all[1:] {
		if m.Holder.IsServer() {
			r.Servers = append(r.Servers, m.Holder.Name)
			r.request.Rejoining = append(r.request.Rejoining, m.Holder.KeyID)
		}
		if m.err != nil {
			r.Unheard = append(r.Unheard, fmt.Sprintf("%s (%v)", m.Holder.Name, m.err))
		}
	}
	for _, name := range all[0].etcd.Servers {
		if name != self.Name && !slices.Contains(r.Servers, name) {
			r.Unheard = append(r.Unheard, name+" (it does not answer as a server)")
		}
	}
	// A server learns the names when it serves.
	if len(all[0].etcd.Servers) == 0 && 1+len(r.Servers) < o.Project.Config.Servers {
		r.Unheard = append(r.Unheard, "any server that does not answer")
	}
	r.request.Position, r.request.Restored = all[0].etcd.Position, o.signRestored(self.ClusterID, peers)
	return r, nil
}

// mayRecover weighs the members that answer. The first is the server to recover from.
func mayRecover(all []inspected) error {
	target, newest, starting := all[0], all[0], 0
	// This comes first, since only a cluster that still has its quorum can follow the advice.
	for _, m := range all {
		if errors.Is(m.err, protocol.ErrUnknownCall) {
			return hint.With(fmt.Errorf("%s has an older release, which cannot say how new its data is", m.Holder.Name),
				"run `prole-image apply` first; if the quorum is lost for good, use `prole-image restore`")
		}
	}
	for _, m := range all {
		// An agent that has joined is served by an API, though this computer may not reach that.
		if m.Hello.Serving || m.etcd.Quorum || m.status.State == protocol.StateJoined {
			return hint.With(fmt.Errorf("the cluster has a quorum, as %s shows", m.Holder.Name),
				"if the servers have only just failed, try again in a minute; otherwise %s", seeStatus)
		}
	}
	for i, m := range all {
		switch name := m.Holder.Name; {
		case !m.Holder.IsServer():
		case m.etcd.Recovering:
			return hint.With(fmt.Errorf("%s is being recovered already", name), seeStatus)
		case m.err != nil && !protocol.Refused(m.err):
			return hint.With(fmt.Errorf("ask %s how new its data is: %w", name, m.err), "run this again")
		case m.err != nil && i == 0:
			return hint.With(fmt.Errorf("%s cannot be recovered from: %w", name, m.err),
				"name another server; a cluster of one server needs no quorum; if no disk is intact, "+
					"use `prole-image restore`")
		case m.err == nil:
			if isStarting(m.status) {
				starting++
			}
			if m.etcd.Position.Compare(newest.etcd.Position) > 0 {
				newest = m
			}
		}
	}
	switch name := newest.Holder.Name; {
	case starting > max(len(target.etcd.Servers), 1)/2:
		return hint.With(errors.New("enough servers for a quorum are starting"),
			"wait until `prole-image status` shows them as joined or blocked")
	case newest.Holder != target.Holder:
		return hint.With(fmt.Errorf("%s has newer data than %s", name, target.Holder.Name),
			"run `prole-image recover %[1]s`; if that fails, power %[1]s off and run this again", name)
	}
	return nil
}

// isStarting reports whether nothing is known to keep a machine from joining.
func isStarting(s protocol.Status) bool { return s.Reason == nil || s.Reason.Code.Passing() }

// Recover returns once the server has recorded the request. From then on it goes on by itself.
func (o *Operator) Recover(ctx context.Context, r RecoveryPlan) error {
	_, err := protocol.Recover.CallWithin(ctx, requestTimeout, o.Credential, r.Target, r.request)
	return err
}

// AwaitRecovered waits until the server serves the cluster.
func (o *Operator) AwaitRecovered(ctx context.Context, r RecoveryPlan, timeout time.Duration) error {
	return o.awaitRestored(ctx, r.Target, r.request.Restored, timeout, reason.RecoveryFailed)
}

const recoverNow = " If the old addresses are gone for good, as with a new router, run `prole-image recover NODE`."

// adviseRecovery is for servers that have lost their addresses, where too few others are left for a quorum.
// A server without a quorum has that advice in its own next step.
func adviseRecovery(machines []Entry, peers []protocol.Peer, servers int) {
	up := map[string]int{}
	for i, p := range peers {
		switch {
		case p.Serves(""):
			up[p.Holder.ClusterID] = servers
		case p.Holder.IsServer() && isStarting(machines[i].Status):
			up[p.Holder.ClusterID]++
		}
	}
	for i, p := range peers {
		if s := machines[i].Status; blockedBy(s, reason.AddressChanged) && up[p.Holder.ClusterID] <= servers/2 {
			s.Reason.Next += recoverNow
		}
	}
}
