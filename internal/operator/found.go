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

// maxLost bounds a charter, which every node of the new cluster shows in each handshake.
const maxLost = 8

// Founding is a new cluster as it is put to the operator.
type Founding struct {
	Founder protocol.Peer
	// Key is the fingerprint of the founder's node key, by its own word.
	Key string
	// Lost are the clusters that are given up, and Members those of their machines that answer.
	Lost, Members []string
	// Datastores are the machines that answer, and may have one.
	Datastores []string
}

// PlanFounding refuses for as long as any cluster of this key works, or may be about to.
// Without force it also does while a machine that answers may have a datastore.
func (o *Operator) PlanFounding(ctx context.Context, name string, force bool) (f Founding, err error) {
	if f.Founder, err = o.Machine(ctx, name); err != nil {
		return f, err
	}
	if h := f.Founder.Holder; h.Kind == trust.KindImage && h.Generation < o.Lock.Generation {
		return f, hint.With(fmt.Errorf("the card of %s has been revoked", name), "build the image again, and flash the card with it")
	}
	peers, err := o.machines(ctx)
	if err != nil {
		return f, err
	}
	lose := func(ids ...string) {
		for _, id := range ids {
			if len(id) == len(o.Credential.KeyID) && !slices.Contains(f.Lost, id) && len(f.Lost) < maxLost {
				f.Lost = append(f.Lost, id)
			}
		}
	}
	lose(o.Lock.ClusterID, f.Founder.Hello.ClusterID)
	waiting := map[string]int{}
	for _, p := range peers {
		s, err := protocol.GetStatus.Call(ctx, o.Credential, p, protocol.None{})
		is := func(code reason.Code) bool { return s.Reason != nil && s.Reason.Code == code }
		if is(reason.NoQuorum) {
			waiting[p.Holder.ClusterID]++ // two of them may be a quorum at any moment
		}
		if p.Holder.IsServer() && (p.Hello.Serving || err != nil || s.State != protocol.StateBlocked || is(reason.K3sStarting) || waiting[p.Holder.ClusterID] > 1) {
			return f, hint.With(fmt.Errorf("%s is a server of cluster %.12s, and is up or starting", p.Holder.Name, p.Holder.ClusterID),
				"found is for a cluster that is lost; to work with this one, run `prole-image pin` with that name")
		}
		if mayHoldDatastore(p, s) {
			f.Datastores = append(f.Datastores, p.Hello.Name)
		}
		if p.Addr == f.Founder.Addr || p.Hello.ID == f.Founder.Hello.ID {
			f.Key = s.Key
		}
		if p.Holder.Kind == trust.KindNode {
			f.Members = append(f.Members, p.Holder.Name)
		}
		lose(p.Hello.ClusterID)
	}
	if len(f.Datastores) > 0 && !force {
		err := fmt.Errorf("the cluster is not lost while the disk of %s may hold its datastore",
			strings.Join(f.Datastores, " or "))
		return f, hint.With(err, "do what `prole-image status` says; or, to give up its workloads and secrets, add --force")
	}
	// Machines that slept through an earlier founding still pin the cluster before it.
	for _, p := range peers {
		lose(strings.Fields(p.Holder.Replaces)...)
	}
	return f, nil
}

// Found signs the charter, hands it to the founder, and returns the new cluster's ID.
func (o *Operator) Found(ctx context.Context, key *trust.ClusterKey, f Founding) (string, error) {
	charter, err := key.InitCredential(f.Lost)
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(ctx, orderTimeout)
	defer cancel()
	founded, err := protocol.InitCluster.Call(ctx, o.Credential, f.Founder, protocol.InitRequest{Credential: charter.PEM(), Revoked: o.Lock.Generation - 1})
	if err != nil {
		return "", fmt.Errorf("found a cluster on %s: %w", f.Founder.Hello.Name, err)
	}
	// The ID goes into the lock, so it is taken from the certificate.
	p, err := protocol.Greet(ctx, o.Network, o.Credential, f.Founder.Addr)
	if err != nil || p.Holder.ClusterID != founded.ClusterID || p.Holder.Replaces != charter.Replaces {
		return "", hint.With(fmt.Errorf("%s does not show the certificate of the new cluster", f.Founder.Hello.Name), "see how it is with `prole-image status`")
	}
	return p.Holder.ClusterID, nil
}
