package protocol

import (
	"slices"

	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Clusters lists, in order, those of which peers prove to be members. It leaves
// out one that the operator has given up for another of them.
func Clusters(peers []Peer) (ids []string) {
	for _, p := range peers {
		id := p.Holder.ClusterID
		givenUp := slices.ContainsFunc(peers, func(other Peer) bool { return other.Holder.Succeeds(id) })
		if p.Holder.Kind == trust.KindNode && !givenUp {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}
