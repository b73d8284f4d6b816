package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// RevokeOperator ends an operator on every machine that answers, and returns the members that do not.
func (o *Operator) RevokeOperator(ctx context.Context, name string) (missed []string, _ error) {
	call := func(p protocol.Peer) error {
		_, err := protocol.RevokeOperator.Call(ctx, o.Credential, p, protocol.OperatorName{Name: name})
		return err
	}
	// No server of ours passes it on there, or knows which machines are off.
	if o.Project.Config.External != nil {
		peers, err := o.machines(ctx, wholeRound)
		return nil, cmp.Or(err, errors.Join(each(peers, call)...))
	}
	c, err := o.currentBy(ctx, wholeRound) // also for the machines that have not joined
	if err != nil {
		return nil, err
	}
	// A server is enough for the others to hear of it in time.
	if err := call(c.server); err != nil {
		return nil, fmt.Errorf("revoke %s: %w", name, err)
	}
	errs := each(c.peers, call)
	for _, m := range c.members {
		i := slices.IndexFunc(c.peers, func(p protocol.Peer) bool { return p.Holder.Name == m.Name })
		if i < 0 || errs[i] != nil {
			missed = append(missed, m.Name)
		}
	}
	return missed, nil
}

// ReplaceKey has the cluster take key, unless an interrupted run has done that.
func (o *Operator) ReplaceKey(ctx context.Context, key *trust.ClusterKey) error {
	next, err := key.OperatorCredential()
	if err != nil {
		return err
	}
	if !next.Follows(o.Credential) {
		return hint.With(fmt.Errorf("%s was not made to replace this cluster key", o.Project.NextKeyPath()),
			"move it away, and run this again")
	}
	if _, err := o.as(next).Server(ctx); err == nil {
		return nil
	}
	server, err := o.Server(ctx)
	if err != nil {
		return err
	}
	identity, err := protocol.GetIdentity.Call(ctx, o.Credential, server, protocol.None{})
	if err == nil && trust.Fingerprint(identity.Key) != server.Holder.ClusterID {
		err = errors.New("it is not the one in its certificate")
	}
	if err != nil {
		return fmt.Errorf("ask %s for the cluster's identity: %w", server.Holder.Name, err)
	}
	handover, err := key.Handover(identity.Key, server.Holder.Replaces, max(o.Lock.Generation, identity.Generation))
	if err != nil {
		return err
	}
	_, err = protocol.ReplaceKey.CallWithin(ctx, requestTimeout, o.Credential, server, *handover)
	return hint.With(err, "run this again; it goes on with the same new key")
}

// UnderKey looks at the cluster as the holder of key, and brings the lock in line with it.
// It returns the members that do not answer to that key.
func (o *Operator) UnderKey(ctx context.Context, key *trust.ClusterKey) (missed []string, _ error) {
	cred, err := key.OperatorCredential()
	if err != nil {
		return nil, err
	}
	c, err := o.as(cred).current(ctx)
	if err != nil {
		return nil, err
	}
	identity, err := protocol.GetIdentity.Call(ctx, cred, c.server, protocol.None{})
	o.Lock.Generation, o.Lock.ClusterID = max(o.Lock.Generation, identity.Generation), c.server.Holder.ClusterID
	for _, m := range c.members {
		if c.machine(m.Name) == nil {
			missed = append(missed, m.Name)
		}
	}
	return missed, err
}

// RotateToken changes the server token, and restarts one server after another with it. It returns those that are off.
func (o *Operator) RotateToken(ctx context.Context, how Rolling) (missed []string, _ error) {
	c, err := o.currentBy(ctx, members(o.Lock.ClusterID, isServer))
	if err != nil {
		return nil, err
	}
	names := []string{c.server.Holder.Name}
	for _, m := range c.members {
		switch {
		case m.Role != config.RoleServer || m.Name == names[0]:
		case c.healthy(m.Name) != nil:
			missed = append(missed, m.Name)
		default:
			names = append(names, m.Name)
		}
	}
	return missed, o.roll(ctx, how, names, func(i int) (task, error) {
		name, request := names[i], protocol.Refresh
		if i == 0 {
			request = protocol.RotateToken
		}
		p := *c.machine(name)
		return task{
			peer: p, why: "a new token", down: requestTimeout + how.Timeout,
			begin: func(ctx context.Context) error {
				how.Tell("Restarting k3s on " + name + " with the new token")
				_, err := request.CallWithin(ctx, requestTimeout, o.Credential, p, protocol.None{})
				return err
			},
			await: func(ctx context.Context) error { return o.awaitHealthy(ctx, c.id, name, how.Timeout) },
		}, c.healthy(name)
	})
}
