package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// The pause between two looks is a quarter of the time that the work has taken so far, within these bounds.
const minPause, maxPause = 100 * time.Millisecond, 2 * time.Second

// until repeats check until it passes, and returns its last failure when the time is up first.
func until(ctx context.Context, timeout time.Duration, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var last error
	for began := time.Now(); ; {
		err := check(ctx)
		if err == nil {
			return nil
		}
		if ctx.Err() != nil {
			return cmp.Or(last, err) // this one may only say that it was cut short
		}
		last = err
		select {
		case <-ctx.Done():
			return err
		case <-time.After(min(max(time.Since(began)/4, minPause), maxPause)):
		}
	}
}

// cluster is one look at the members, and at the machines that answer.
type cluster struct {
	id      string
	server  protocol.Peer
	peers   []protocol.Peer
	members []protocol.Member
}

// lookFor gives a server, and the members that are needed, all the time to answer. Of the others it may lack any.
func (o *Operator) lookFor(ctx context.Context, clusterID string, needed func(protocol.Member) bool) (cluster, error) {
	peers, err := o.machines(ctx, members(clusterID, needed))
	if err != nil {
		return cluster{id: clusterID}, err
	}
	return o.clusterAmong(ctx, clusterID, peers)
}

func anyMember(protocol.Member) bool  { return true }
func noMember(protocol.Member) bool   { return false }
func isServer(m protocol.Member) bool { return m.Role == config.RoleServer }

func named(name string) func(protocol.Member) bool {
	return func(m protocol.Member) bool { return m.Name == name }
}

func (o *Operator) clusterAmong(ctx context.Context, id string, peers []protocol.Peer) (c cluster, err error) {
	c.id, c.peers = id, peers
	err = c.onAnyServer(func(p protocol.Peer) (err error) {
		c.server = p
		c.members, err = protocol.ListMembers.Call(ctx, o.Credential, p, protocol.None{})
		return err
	})
	return c, err
}

// onAnyServer tries one server after another, until the call succeeds.
func (c cluster) onAnyServer(call func(protocol.Peer) error) error {
	err := errors.New("no server is up")
	for _, p := range c.serving() {
		err = call(p)
		if err == nil {
			break
		}
	}
	return err
}

func (c cluster) machine(name string) *protocol.Peer {
	for i, p := range c.peers {
		if p.Holder.Kind == trust.KindNode && p.Holder.ClusterID == c.id && p.Holder.Name == name {
			return &c.peers[i]
		}
	}
	return nil
}

// serversFirst lists the members' names in the order in which they are changed.
func (c cluster) serversFirst() (names []string) {
	byRole := func(a, b protocol.Member) int { return cmp.Compare(b.Role, a.Role) }
	for _, m := range slices.SortedStableFunc(slices.Values(c.members), byRole) {
		names = append(names, m.Name)
	}
	return names
}

func (c cluster) member(name string) (m protocol.Member) {
	if i := slices.IndexFunc(c.members, named(name)); i >= 0 {
		m = c.members[i]
	}
	return m
}

// healthy reports why a member cannot be counted on. Its Node alone would not show a death for a while.
func (c cluster) healthy(name string) error {
	m, p := c.member(name), c.machine(name)
	etcd := slices.ContainsFunc(c.members, func(m protocol.Member) bool { return m.Voter })
	switch {
	case p == nil:
		return fmt.Errorf("%s does not answer", name)
	case m.Role == config.RoleServer && !p.Hello.Serving:
		return fmt.Errorf("the API of %s is not ready", name)
	case !m.Ready:
		return fmt.Errorf("%s is not Ready", name)
	case m.Role == config.RoleServer && !m.Voter && etcd:
		return fmt.Errorf("%s is not a voting member of etcd", name)
	}
	return nil
}

// allHealthy reports the first member that is not.
func (c cluster) allHealthy() (err error) {
	for _, m := range c.members {
		err = cmp.Or(err, c.healthy(m.Name))
	}
	return err
}

// serving are the servers that can answer for the cluster.
func (c cluster) serving() []protocol.Peer {
	return slices.DeleteFunc(slices.Clone(c.peers), func(p protocol.Peer) bool {
		return !p.Serves("") || p.Holder.ClusterID != c.id
	})
}

// current finds the cluster that Server does, and looks at it.
func (o *Operator) current(ctx context.Context) (cluster, error) {
	return o.currentBy(ctx, members(o.Lock.ClusterID, anyMember))
}

func (o *Operator) currentBy(ctx context.Context, g goal) (cluster, error) {
	peers, err := o.machines(ctx, g)
	if err != nil {
		return cluster{}, err
	}
	server, err := o.serverAmong(peers)
	if err != nil {
		return cluster{}, err
	}
	return o.clusterAmong(ctx, server.Holder.ClusterID, peers)
}

// awaitHealthy waits until a member can be counted on.
func (o *Operator) awaitHealthy(ctx context.Context, clusterID, name string, timeout time.Duration) error {
	return awaitBack(ctx, name, timeout, func(ctx context.Context) error {
		c, err := o.lookFor(ctx, clusterID, named(name))
		return cmp.Or(err, c.healthy(name))
	})
}

func awaitBack(ctx context.Context, name string, timeout time.Duration, check func(context.Context) error) error {
	if err := until(ctx, timeout, check); err != nil {
		return hint.With(fmt.Errorf("%s is not back after %v: %w", name, timeout, err), seeStatus)
	}
	return nil
}

const seeStatus = "see how it is with `prole-image status`"

func notJoined(s protocol.Status) error {
	return fmt.Errorf("it is %s at the step %s", s.State, s.Step)
}

// findAgain greets a machine that may have restarted, or have another lease.
func (o *Operator) findAgain(ctx context.Context, p protocol.Peer) (protocol.Peer, protocol.Status, error) {
	again, err := protocol.Greet(ctx, o.Network, o.Credential, p.Addr)
	if err != nil || again.Hello.Name != p.Hello.Name {
		again, err = o.Machine(ctx, p.Hello.Name)
	}
	if err != nil {
		return p, protocol.Status{}, errors.New("it does not answer")
	}
	s, err := protocol.GetStatus.Call(ctx, o.Credential, again, protocol.None{})
	return again, s, err
}
