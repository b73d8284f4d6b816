//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// trusted is what this machine knows, without the token.
func (n *node) trusted() protocol.Trust {
	t := n.membership().Trust
	t.RevokedOperators = union(t.RevokedOperators, n.known.RevokedOperators)
	return t
}

func union(a, b []string) []string {
	names := slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
	return slices.DeleteFunc(names, func(name string) bool { return name == trust.Owner })
}

func (n *node) trustDigest() string {
	t := n.trusted()
	return fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(nil, n.credential().KeyFingerprint(), t.RevokedOperators, t.Handover != nil, t.Rotations)))
}

// trustFor is what a member that has checked in is told.
func (n *node) trustFor(member trust.Holder) protocol.Trust {
	t := n.view.Load().trust
	if member.IsServer() {
		t.Token = n.password()
	} else if t.Handover != nil {
		t.Handover = &trust.Handover{Chain: t.Handover.Chain, Agent: t.Handover.Agent}
	}
	return t
}

// learn takes from a server's word whatever is newer.
func (n *node) learn(t protocol.Trust) error {
	if err := n.revoke(t.RevokedOperators...); err != nil {
		return err
	}
	if t.Handover != nil {
		cred, _, err := t.Handover.Node(n.cred)
		// A server that has joined since keeps it too, for the members that were off.
		if err == nil && (cred.Follows(n.cred) || cred.KeyFingerprint() == n.cred.KeyFingerprint() && n.member.Trust.Handover == nil) {
			err = n.takeHandover(t.Handover)
		}
		if err != nil {
			return fmt.Errorf("take the new cluster key: %w", err)
		}
	}
	return nil
}

// revoke ends operators on this machine. The card has them too, for when the data disk is missing.
func (n *node) revoke(names ...string) error {
	all := union(n.trusted().RevokedOperators, names)
	if len(all) == 0 && n.cardErrs[choreKnown] == nil {
		return nil
	}
	// It holds from now on, and is written wherever it can be, even if one place fails.
	n.known.RevokedOperators = all
	err := n.saveKnown()
	n.onCard(choreKnown, err)
	switch {
	case (n.member == nil || !n.guarded) && len(names) > 0:
		return err // the operator must hear that it will not outlast a reboot
	case n.member == nil, !n.guarded, slices.Equal(all, n.member.Trust.RevokedOperators):
		return nil
	}
	return n.amend(func(m *state.Member) { m.Trust.RevokedOperators = all })
}

// endAccess takes from the API the rights of operators who have none here, and of removed nodes.
func (n *node) endAccess(ctx context.Context) error {
	if n.health.desk == nil {
		return nil
	}
	if digest := n.trustDigest(); digest != n.health.accessEnded {
		if err := n.health.desk.EndAccess(ctx, n.trusted().RevokedOperators); err != nil {
			return err
		}
		n.health.accessEnded = digest
	}
	// A removal writes the policy itself. This is for one by an older server, and for a policy that was deleted.
	if n.due(n.contact.refusedRemoved, checkInEvery) {
		n.contact.refusedRemoved = n.Now()
		if err := n.health.desk.RefuseRemoved(ctx); err != nil {
			n.Log.Warn("cannot shut removed nodes out", "error", err)
		}
	}
	return nil
}

var errNotOwner = errors.New("only the holder of the cluster key may do that")

func isOwner(h trust.Holder) bool { return h.Kind == trust.KindOperator && h.Name == trust.Owner }

func (n *node) serveTrust(s *protocol.Server) {
	protocol.RevokeOperator.Handle(s, func(ctx context.Context, by caller, o protocol.OperatorName) (none, error) {
		if !isOwner(by) {
			return none{}, errNotOwner
		}
		n.Log.Warn("an operator is revoked", "name", o.Name)
		return none{}, n.obey(ctx, func(ctx context.Context) error { return errors.Join(n.revoke(o.Name), n.endAccess(ctx)) })
	})
	protocol.GetIdentity.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, _ caller, _ none) (protocol.IdentityKey, error) {
		ended, err := desk.Revoke(ctx, protocol.Revocation{})
		return protocol.IdentityKey{Key: n.view.Load().cred.IdentityKey(), Generation: ended.Generation + 1}, err
	}))
	protocol.ReplaceKey.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, by caller, h trust.Handover) (none, error) {
		if !isOwner(by) && by != n.view.Load().cred.Holder {
			return none{}, errNotOwner
		}
		members, err := desk.Members(ctx)
		if err == nil {
			err = n.obey(ctx, func(ctx context.Context) error { return n.replaceKey(ctx, &h) })
		}
		if err == nil {
			refreshAll(ctx, n.Peers, n.view.Load().cred, members)
		}
		return none{}, err
	}))
	protocol.RotateToken.Handle(s, with(n.viewDesk, func(ctx context.Context, _ *admit.Server, by caller, _ none) (none, error) {
		n.Log.Warn("an operator rotates the server token", "operator", by.Name)
		return none{}, n.obey(ctx, n.rotateToken)
	}))
	protocol.Refresh.Handle(s, func(ctx context.Context, by caller, _ none) (none, error) {
		if by.Kind != trust.KindOperator && !by.IsServer() {
			return none{}, errors.New("an agent has no news")
		}
		return none{}, n.obey(ctx, func(ctx context.Context) error { return n.refresh(ctx, by.Kind == trust.KindOperator) })
	})
}

// refresh checks in with every server, since not all may have the news yet.
func (n *node) refresh(ctx context.Context, byOperator bool) error {
	if n.member == nil || !n.guarded {
		return errNoStorage
	}
	n.contact.tokenOrdered = byOperator
	defer func() { n.contact.tokenOrdered = false }()
	var failed error
	heard := map[string]bool{}
	for p := range n.servers(ctx) {
		if n.canServe(p) && !heard[p.Holder.Name] {
			_, err := n.checkInWith(ctx, p)
			failed, heard[p.Holder.Name] = cmp.Or(failed, err), true
		}
	}
	return failed
}

// refreshAll tells the other members that there is news. One that misses it hears at its next check-in.
func refreshAll(ctx context.Context, peers protocol.Network, self *trust.Credential, members []protocol.Member) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	var told errgroup.Group
	told.SetLimit(16)
	for _, m := range members {
		if addr, err := netip.ParseAddr(m.Address); err == nil && addr.IsGlobalUnicast() && m.Name != self.Name {
			told.Go(func() error {
				p, err := protocol.Greet(ctx, peers, self, netip.AddrPortFrom(addr, protocol.Port))
				if err == nil {
					_, err = protocol.Refresh.Call(ctx, self, p, protocol.None{})
				}
				return err
			})
		}
	}
	_ = told.Wait()
}
