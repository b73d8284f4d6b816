package admit

import (
	"context"

	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

// Voters asks each of etcd's whether it is up. A cluster of one server has none.
func Voters(ctx context.Context, s *Server) ([]election.Voter, error) {
	members, err := s.quorum().members(ctx)
	return askVoters(ctx, s.Etcd, members), err
}

// Wanted gives the versions and the config that every node should have.
func Wanted(ctx context.Context, s *Server) (want protocol.ClusterHealth, _ error) {
	cluster, err := loadCluster(ctx, s.Client)
	if err != nil {
		return want, err
	}
	current := cluster.History.Current
	want.Versions = protocol.Versions{K3s: oldestK3s(s.K3sVersion, cluster.Slots), Revision: current.Number}
	// A server that has joined with an image as new as the revision has never fetched it.
	if r, err := s.Revisions.Read(current.Digest); err == nil {
		want.Config = revision.Sum(r.Config)
	}
	return want, nil
}
