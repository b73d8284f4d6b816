package admit

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// CheckIn tells a member how it stands, and gives its Node the role labels that it asks for.
func (d *Server) CheckIn(ctx context.Context, caller trust.Holder, want protocol.CheckInRequest) (protocol.CheckInResponse, error) {
	if caller.ClusterID != d.Identity.ID() {
		return protocol.CheckInResponse{}, reason.OtherCluster.Errorf("The server is of cluster %.12s.", d.Identity.ID())
	}
	rec, err := load[nodeRecord](ctx, d.Client, nodeRecordName(caller.Name))
	if err != nil {
		return protocol.CheckInResponse{}, err
	}
	if rec.Value.Key != "" && rec.Value.Key != caller.KeyID {
		return protocol.CheckInResponse{}, reason.NameTaken.Errorf("The name %s has gone to another machine.", caller.Name)
	}
	cluster, err := d.cluster(ctx)
	if err == nil && cluster.Leaving == caller.Name && !rec.Value.Removed {
		cluster, err = d.stay(ctx, cluster, caller.Name)
	}
	switch {
	case err != nil:
		return protocol.CheckInResponse{}, err
	// A server that stopped by itself now could take etcd's quorum with it.
	case cluster.Leaving == caller.Name:
		return protocol.CheckInResponse{}, unfinished(caller.Name)
	// A machine that was off when it was removed may have registered again.
	case rec.Value.Removed:
		return protocol.CheckInResponse{}, cmp.Or[error](d.Client.Delete(ctx, nodeRef(caller.Name)), &reason.Blocked{Code: reason.Removed})
	case caller.IsServer() && cluster.Slots.Filled().Index(caller.Name) < 0:
		return protocol.CheckInResponse{}, reason.NoSlot.Errorf("This server has none; run `prole-firstboot reset` on it.")
	}
	standing, node, err := d.standing(ctx, cluster, caller.Name)
	if !caller.IsServer() {
		theirs, _ := d.Revisions.ForAgents(standing.Revision.Digest) // the agent hears why when it asks for the file
		standing.Revision.Digest = cmp.Or(theirs, standing.Revision.Digest)
	}
	if node == nil {
		return standing, err
	}
	if err := d.mark(ctx, rec, node, want); err != nil {
		return standing, err
	}
	var patch kube.NodePatch
	patch.Metadata.Labels = map[string]string{}
	for key, value := range want.Roles {
		// These three draw privileged pods, and k3s sets them where they are true.
		role, ok := strings.CutPrefix(key, k3s.RolePrefix)
		if !ok || role == "control-plane" || role == "master" || role == "etcd" {
			return standing, fmt.Errorf("a node may not ask for the label %.80q", key)
		}
		if old, set := node.Labels[key]; !set || old != value {
			patch.Metadata.Labels[key] = value
		}
	}
	if len(patch.Metadata.Labels) == 0 {
		return standing, nil
	}
	return standing, d.Client.PatchNode(ctx, caller.Name, patch)
}

// IsMember fails for a caller that does not hold its name in this cluster.
func (d *Server) IsMember(ctx context.Context, caller trust.Holder) error {
	rec, err := load[nodeRecord](ctx, d.Client, nodeRecordName(caller.Name))
	if err == nil && (caller.ClusterID != d.Identity.ID() || rec.Value.Key != caller.KeyID || rec.Value.Removed) {
		return fmt.Errorf("%s is not a member", caller.Name)
	}
	return err
}

// stay calls off a server's own removal: it runs again, so its reset was given up. It must still be in etcd.
func (d *Server) stay(ctx context.Context, cluster clusterRecord, name string) (clusterRecord, error) {
	if members, err := d.etcdMembers(ctx); !slices.ContainsFunc(members, named(name)) {
		return cluster, err
	}
	return update(ctx, d.Client, clusterRecordName, func(c *clusterRecord) error {
		if c.Leaving == name {
			c.Leaving = ""
		}
		return nil
	})
}
