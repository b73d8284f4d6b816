package admit

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// Members lists every Node, and every server that has a seat but no Node, by name.
func (d *Server) Members(ctx context.Context) ([]protocol.Member, error) {
	cluster, err := d.cluster(ctx)
	if err != nil {
		return nil, err
	}
	nodes, err := kube.Get[corev1.NodeList](ctx, d.Client, nodeRef(""))
	if err != nil {
		return nil, err
	}
	var members []protocol.Member
	for _, node := range nodes.Items {
		members = append(members, memberOf(&node))
	}
	for _, seat := range cluster.Slots.Filled() {
		if i := slices.IndexFunc(members, func(m protocol.Member) bool { return m.Name == seat.Name }); i >= 0 {
			members[i].Role = config.RoleServer
		} else {
			members = append(members, protocol.Member{Name: seat.Name, Role: config.RoleServer, K3sVersion: seat.K3s})
		}
	}
	slices.SortFunc(members, func(a, b protocol.Member) int { return cmp.Compare(a.Name, b.Name) })
	return members, nil
}

func nodeRef(name string) kube.Ref { return kube.Ref{APIVersion: "v1", Resource: "nodes", Name: name} }

func memberOf(node *corev1.Node) protocol.Member {
	m := protocol.Member{
		Name: node.Name, Role: config.RoleAgent, K3sVersion: node.Status.NodeInfo.KubeletVersion, Arch: node.Status.NodeInfo.Architecture,
		Ready: kube.Holds(node, corev1.NodeReady), Cordoned: node.Spec.Unschedulable, Voter: kube.Holds(node, Voter),
	}
	// A kubelet may not give itself this label.
	if _, ok := node.Labels[k3s.RolePrefix+"control-plane"]; ok {
		m.Role = config.RoleServer
	}
	if i := slices.IndexFunc(node.Status.Addresses, func(a corev1.NodeAddress) bool { return a.Type == corev1.NodeInternalIP }); i >= 0 {
		m.Address = node.Status.Addresses[i].Address
	}
	return m
}
