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
)

// follow is the pause between two looks at work that takes minutes.
const follow = 2 * time.Second

// until repeats check until it passes, and returns its last failure when ctx ends first.
func until(ctx context.Context, check func() error) error {
	for last := error(nil); ; {
		err := check()
		if ctx.Err() != nil && err != nil {
			return cmp.Or(last, err)
		} else if last = err; err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(follow):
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

func (o *Operator) look(ctx context.Context, clusterID string) (c cluster, err error) {
	c.id = clusterID
	if c.peers, err = o.machines(ctx); err != nil {
		return c, err
	}
	err = errors.New("no server is up")
	for _, c.server = range c.serving() {
		if c.members, err = protocol.ListMembers.Call(ctx, o.Credential, c.server, protocol.None{}); err == nil {
			break
		}
	}
	return c, err
}

func (c cluster) machine(name string) *protocol.Peer {
	return member(c.peers, c.id, name)
}

func (c cluster) member(name string) (m protocol.Member) {
	if i := slices.IndexFunc(c.members, func(m protocol.Member) bool { return m.Name == name }); i >= 0 {
		m = c.members[i]
	}
	return m
}

// sound reports why a member cannot be counted on. Its Node alone would not show a death for a while.
func (c cluster) sound(name string) error {
	m, p := c.member(name), c.machine(name)
	switch {
	case p == nil:
		return fmt.Errorf("%s does not answer", name)
	case m.Role == config.RoleServer && !p.Hello.Serving:
		return fmt.Errorf("the API of %s is not ready", name)
	case !m.Ready:
		return fmt.Errorf("%s is not Ready", name)
	case m.Role == config.RoleServer && !m.Voter && slices.ContainsFunc(c.members, func(m protocol.Member) bool { return m.Voter }):
		return fmt.Errorf("%s is not a voting member of etcd", name)
	}
	return nil
}

// serving are the servers that can answer for the cluster.
func (c cluster) serving() []protocol.Peer {
	return slices.DeleteFunc(slices.Clone(c.peers), func(p protocol.Peer) bool {
		return !p.Serves("") || p.Holder.ClusterID != c.id
	})
}

// current finds the cluster that Server does, and looks at it.
func (o *Operator) current(ctx context.Context) (cluster, error) {
	server, err := o.Server(ctx)
	if err != nil {
		return cluster{}, err
	}
	return o.look(ctx, server.Holder.ClusterID)
}

// awaitSound waits until a member can be counted on.
func (o *Operator) awaitSound(ctx context.Context, clusterID, name string, patience time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := until(ctx, func() error {
		c, err := o.look(ctx, clusterID)
		return cmp.Or(err, c.sound(name))
	}); err != nil {
		return hint.With(fmt.Errorf("%s is not back after %v: %w", name, patience, err),
			"see how it is with `prole-image status`")
	}
	return nil
}

// findAgain greets a machine that may have restarted, or have another lease.
func (o *Operator) findAgain(ctx context.Context, p protocol.Peer) (protocol.Peer, protocol.Status, error) {
	again, err := protocol.Greet(ctx, o.Network, o.Credential, p.Addr)
	if err != nil || again.Hello.Name != p.Hello.Name {
		if again, err = o.Machine(ctx, p.Hello.Name); err != nil {
			return p, protocol.Status{}, errors.New("it does not answer")
		}
	}
	s, err := protocol.GetStatus.Call(ctx, o.Credential, again, protocol.None{})
	protocol.Scrub(&s)
	return again, s, err
}
