//go:build linux

package api

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

var errNotOwner = errors.New("only the holder of the cluster key may do that")

func isOwner(h caller) bool { return h.Kind == trust.KindOperator && h.Name == trust.Owner }

// serveTrust answers the calls about credentials, keys and tokens.
func (s handlers) serveTrust() {
	log := s.host.Log
	grant := func(call protocol.Endpoint[protocol.AccessRequest, protocol.Access], rights protocol.Rights) {
		onServer(s, call,
			func(a server, ctx context.Context, by caller, r protocol.AccessRequest) (protocol.Access, error) {
				access, err := a.GrantAccess(ctx, by, rights, r)
				if err == nil {
					access.VIP = s.node.Snapshot().VIP
					log.Info("an operator got a kubeconfig", "operator", by.Name, "readOnly", rights == protocol.View)
				}
				return access, err
			})
	}
	grant(protocol.GrantAccess, protocol.Administer)
	grant(protocol.GrantViewing, protocol.View)
	onServer(s, protocol.Revoke,
		func(a server, ctx context.Context, by caller, r protocol.Revocation) (protocol.Revocation, error) {
			log.Warn("an operator revokes images", "operator", by.Name, "generation", r.Generation)
			return a.Revoke(ctx, r)
		})
	do(s, protocol.RevokeOperator, func(ctx context.Context, by caller, o protocol.OperatorName) error {
		if !isOwner(by) {
			return errNotOwner
		}
		log.Warn("an operator is revoked", "name", o.Name)
		return s.node.RevokeOperator(ctx, o.Name)
	})
	onServer(s, protocol.GetIdentity,
		func(a server, ctx context.Context, _ caller, _ none) (protocol.IdentityKey, error) {
			ended, err := a.Revoke(ctx, protocol.Revocation{})
			return protocol.IdentityKey{Key: s.Credential().IdentityKey(), Generation: ended.Generation + 1}, err
		})
	doOnServer(s, protocol.ReplaceKey, func(a server, ctx context.Context, by caller, h trust.Handover) error {
		if !isOwner(by) && by != s.Credential().Holder {
			return errNotOwner
		}
		members, err := a.Members(ctx)
		if err == nil {
			err = s.node.ReplaceKey(ctx, &h)
		}
		if err == nil {
			s.refreshAll(ctx, members)
		}
		return err
	})
	doOnServer(s, protocol.RotateToken, func(_ server, ctx context.Context, by caller, _ none) error {
		log.Warn("an operator rotates the server token", "operator", by.Name)
		return s.node.RotateToken(ctx)
	})
	protocol.GetToken.Handle(s.Server, func(_ context.Context, by caller, _ none) (protocol.Trust, error) {
		tokens := s.files.Tokens()
		t := protocol.Trust{Token: tokens.Password(), Rotations: s.node.Snapshot().Trust.Rotations}
		if r, open := tokens.Rotation(); open {
			t.Token, t.Rotations = r.New, t.Rotations+1
		}
		// With no API to ask who has been removed, it goes by what it last saw.
		if !slices.Contains(s.node.Snapshot().ServerKeys, by.KeyID) {
			return protocol.Trust{}, errors.New("the caller is not one of its servers")
		}
		return t, nil
	})
	do(s, protocol.Refresh, func(ctx context.Context, by caller, _ none) error {
		if by.Kind != trust.KindOperator && !by.IsServer() {
			return errors.New("an agent has no news")
		}
		return s.node.Refresh(ctx, by.Kind == trust.KindOperator)
	})
}

// trustFor is what a member that has checked in is told.
func (s handlers) trustFor(member caller) protocol.Trust {
	t := s.node.Snapshot().Trust
	if member.IsServer() {
		t.Token = s.files.Tokens().Password()
	} else if t.Handover != nil {
		t.Handover = &trust.Handover{Chain: t.Handover.Chain, Agent: t.Handover.Agent}
	}
	return t
}

// refreshAll tells the other members that there is news. One that misses it hears at its next check-in.
func (s handlers) refreshAll(ctx context.Context, members []protocol.Member) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	self := s.Credential()
	var told errgroup.Group
	told.SetLimit(16)
	for _, m := range members {
		if addr, err := netip.ParseAddr(m.Address); err == nil && addr.IsGlobalUnicast() && m.Name != self.Name {
			told.Go(func() error {
				p, err := protocol.Greet(ctx, s.host.Peers, self, netip.AddrPortFrom(addr, protocol.Port))
				if err == nil {
					_, err = protocol.Refresh.Call(ctx, self, p, none{})
				}
				return err
			})
		}
	}
	_ = told.Wait()
}
