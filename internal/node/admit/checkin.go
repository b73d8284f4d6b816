package admit

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// CheckIn tells a member about its cluster, and gives its Node the role labels that it asks for.
func (s *Server) CheckIn(ctx context.Context, caller trust.Holder, want protocol.CheckInRequest,
) (answer protocol.CheckInResponse, _ error) {
	if caller.ClusterID != s.Identity.ID() {
		return answer, reason.OtherCluster.Errorf("The server is of cluster %.12s.", s.Identity.ID())
	}
	rec, err := loadNode(ctx, s.Client, caller.Name)
	if err != nil {
		return answer, err
	}
	if rec.Value.Key != "" && rec.Value.Key != caller.KeyID {
		return answer, reason.NameTaken.Errorf("The name %s has gone to another machine.", caller.Name)
	}
	cluster, err := loadCluster(ctx, s.Client)
	if err == nil && cluster.Leaving == caller.Name && !rec.Value.Removed {
		cluster, err = s.quorum().stay(ctx, cluster, caller.Name)
	}
	switch {
	case err != nil:
		return answer, err
	// A server that stopped by itself now could take etcd's quorum with it.
	case cluster.Leaving == caller.Name, rec.Value.Removed && cluster.Slots.Filled().Index(caller.Name) >= 0:
		return answer, unfinished(caller.Name)
	// A machine that was off when it was removed may have registered again.
	case rec.Value.Removed:
		err := s.Client.Delete(ctx, kube.NodeRef(caller.Name))
		return answer, cmp.Or[error](err, &reason.Blocked{Code: reason.Removed})
	case caller.IsServer() && cluster.Slots.Filled().Index(caller.Name) < 0:
		return answer, reason.NoSlot.Errorf("This server has none; run `prole-firstboot reset` on it.")
	}
	answer, node, err := s.describe(ctx, cluster, caller.Name)
	if !caller.IsServer() {
		theirs, _ := s.Revisions.ForAgents(answer.Revision.Digest) // the agent hears why when it asks for the file
		answer.Revision.Digest = cmp.Or(theirs, answer.Revision.Digest)
	}
	if node == nil {
		return answer, err
	}
	if len(rec.Value.IDs) == 0 && len(want.IDs) > 0 {
		known, err := Hardware(ctx, s)
		if err != nil {
			return answer, err
		}
		rec.Value.IDs = known.Of(caller.Name, want.IDs) // saved with the labels
	}
	if err := applyLabels(ctx, s, rec, node, want); err != nil {
		return answer, err
	}
	var patch kube.NodePatch
	patch.Metadata.Labels = map[string]string{}
	for key, value := range want.Roles {
		// These three draw privileged pods, and k3s sets them where they are true.
		role, ok := strings.CutPrefix(key, k3s.RolePrefix)
		if !ok || role == "control-plane" || role == "master" || role == "etcd" {
			return answer, fmt.Errorf("a node may not ask for the label %.80q", key)
		}
		if old, set := node.Labels[key]; !set || old != value {
			patch.Metadata.Labels[key] = value
		}
	}
	if len(patch.Metadata.Labels) == 0 {
		return answer, nil
	}
	return answer, kube.Merge(ctx, s.Client, kube.NodeRef(caller.Name), patch)
}

// IsMember fails for a caller that does not hold its name in this cluster.
func (s *Server) IsMember(ctx context.Context, caller trust.Holder) error {
	rec, err := loadNode(ctx, s.Client, caller.Name)
	if err == nil && (caller.ClusterID != s.Identity.ID() || rec.Value.Key != caller.KeyID || rec.Value.Removed) {
		return fmt.Errorf("%s is not a member", caller.Name)
	}
	return err
}

// describe returns what a member is told of the cluster, and its Node if it has one.
func (s *Server) describe(ctx context.Context, cluster clusterRecord, name string,
) (protocol.CheckInResponse, *corev1.Node, error) {
	hash, err := s.K3s.CAHash()
	if err != nil {
		return protocol.CheckInResponse{}, nil, err
	}
	node, err := findNode(ctx, s.Client, name)
	return protocol.CheckInResponse{
		URL: "https://" + netip.AddrPortFrom(s.Address, k3s.Port).String(), CAHash: hash,
		K3sVersion: oldestK3s(s.K3sVersion, cluster.Slots), Registered: node != nil, Time: s.Now(),
		Servers: cluster.Slots.Addresses(), Revision: cluster.History.Current,
	}, node, err
}

// ForgetPassword is for a member that has lost its node password. Its key proves the name in that one's place.
func (s *Server) ForgetPassword(ctx context.Context, caller trust.Holder) error {
	if err := s.IsMember(ctx, caller); err != nil {
		return err
	}
	return s.Client.Delete(ctx, passwordRef(caller.Name))
}
