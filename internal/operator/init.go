package operator

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// maxLost bounds an init credential, which every node of the new cluster shows in each handshake.
const maxLost = 8

// InitPlan is what the operator confirms before a new cluster is started.
type InitPlan struct {
	Server protocol.Peer
	// Key is the fingerprint of that machine's node key, as it states it.
	Key string
	// Lost are the clusters that are given up, and Members those of their machines that answer.
	Lost, Members []string
	// Datastores are the machines that answer, and may have one.
	Datastores []string
}

// PlanInit refuses for as long as any cluster of this key works, or may be about to.
// Without force it also does while a machine that answers may have a datastore.
func (o *Operator) PlanInit(ctx context.Context, name string, force bool) (plan InitPlan, err error) {
	var peers []protocol.Peer
	plan.Server, peers, err = o.find(ctx, name, wholeRound)
	if err != nil {
		return plan, err
	}
	if h := plan.Server.Holder; h.Kind == trust.KindImage && h.Generation < o.Lock.Generation {
		return plan, hint.With(fmt.Errorf("the image on %s has been revoked", name),
			"build the image again, and flash the boot disk with it")
	}
	lose := func(ids ...string) {
		for _, id := range ids {
			if len(id) == len(o.Credential.KeyID) && !slices.Contains(plan.Lost, id) && len(plan.Lost) < maxLost {
				plan.Lost = append(plan.Lost, id)
			}
		}
	}
	lose(o.Lock.ClusterID, plan.Server.Hello.ClusterID)
	waiting := map[string]int{}
	statuses := each(peers, func(p protocol.Peer) protocol.Status { return o.statusOf(ctx, p) })
	for i, p := range peers {
		s := statuses[i]
		if blockedBy(s, reason.NoQuorum) {
			waiting[p.Holder.ClusterID]++ // two of them may be a quorum at any moment
		}
		starting := s.State != protocol.StateBlocked || blockedBy(s, reason.K3sStarting, reason.NoAnswer)
		if h := p.Holder; h.IsServer() && (p.Hello.Serving || starting || waiting[h.ClusterID] > 1) {
			err := fmt.Errorf("%s is a server of cluster %.12s, and is up or starting", h.Name, h.ClusterID)
			return plan, hint.With(err,
				"`found` is for a cluster that is lost; to work with this one, run `prole-image pin` with that name")
		}
		if mayHoldDatastore(p, s) {
			plan.Datastores = append(plan.Datastores, p.Hello.Name)
		}
		if p.Addr == plan.Server.Addr || p.Hello.ID == plan.Server.Hello.ID {
			plan.Key = s.Key
		}
		if p.Holder.Kind == trust.KindNode {
			plan.Members = append(plan.Members, p.Holder.Name)
		}
		lose(p.Hello.ClusterID)
	}
	if len(plan.Datastores) > 0 && !force {
		err := fmt.Errorf("the cluster is not lost while the disk of %s may hold its datastore",
			strings.Join(plan.Datastores, " or "))
		return plan, hint.With(err,
			"do what `prole-image status` says; or, to give up its workloads and secrets, add --force")
	}
	// Machines that were off when an earlier cluster was replaced still pin that one.
	for _, p := range peers {
		lose(strings.Fields(p.Holder.Replaces)...)
	}
	return plan, nil
}

// InitCluster signs an init credential, hands it to the first server, and returns the new cluster's ID.
func (o *Operator) InitCluster(ctx context.Context, key *trust.ClusterKey, plan InitPlan) (string, error) {
	cred, err := key.InitCredential(plan.Lost)
	if err != nil {
		return "", err
	}
	request := protocol.InitRequest{Credential: cred.PEM(), Revoked: o.Lock.Generation - 1}
	started, err := protocol.InitCluster.CallWithin(ctx, requestTimeout, o.Credential, plan.Server, request)
	if err != nil {
		return "", fmt.Errorf("start a cluster on %s: %w", plan.Server.Hello.Name, err)
	}
	// The ID goes into the lock, so it is taken from the certificate.
	p, err := protocol.Greet(ctx, o.Network, o.Credential, plan.Server.Addr)
	if err != nil || p.Holder.ClusterID != started.ClusterID || p.Holder.Replaces != cred.Replaces {
		return "", hint.With(fmt.Errorf("%s does not show the certificate of the new cluster", plan.Server.Hello.Name),
			seeStatus)
	}
	return p.Holder.ClusterID, nil
}
