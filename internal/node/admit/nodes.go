package admit

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// Members lists every Node, and every server that has a slot but no Node, by name.
func (s *Server) Members(ctx context.Context) ([]protocol.Member, error) {
	cluster, err := loadCluster(ctx, s.Client)
	if err != nil {
		return nil, err
	}
	nodes, err := kube.Get[corev1.NodeList](ctx, s.Client, kube.NodeRef(""))
	if err != nil {
		return nil, err
	}
	var members []protocol.Member
	for _, node := range nodes.Items {
		members = append(members, memberOf(&node))
	}
	for _, slot := range cluster.Slots.Filled() {
		if i := slices.IndexFunc(members, func(m protocol.Member) bool { return m.Name == slot.Name }); i >= 0 {
			members[i].Role = config.RoleServer
		} else {
			members = append(members, protocol.Member{Name: slot.Name, Role: config.RoleServer, K3sVersion: slot.K3s})
		}
	}
	slices.SortFunc(members, func(a, b protocol.Member) int { return cmp.Compare(a.Name, b.Name) })
	return members, nil
}

func serverNodes(ctx context.Context, client *kube.Client) ([]corev1.Node, error) {
	nodes, err := kube.Get[corev1.NodeList](ctx, client, kube.NodeRef(""))
	agent := func(node corev1.Node) bool { return memberOf(&node).Role != config.RoleServer }
	return slices.DeleteFunc(nodes.Items, agent), err
}

func memberOf(node *corev1.Node) protocol.Member {
	info := node.Status.NodeInfo
	m := protocol.Member{
		Name: node.Name, Role: config.RoleAgent, K3sVersion: info.KubeletVersion, Arch: info.Architecture,
		Ready: kube.Holds(node, corev1.NodeReady), Cordoned: node.Spec.Unschedulable, Voter: kube.Holds(node, Voter),
	}
	// A kubelet may not give itself this label.
	if _, ok := node.Labels[k3s.RolePrefix+"control-plane"]; ok {
		m.Role = config.RoleServer
	}
	internal := func(a corev1.NodeAddress) bool { return a.Type == corev1.NodeInternalIP }
	if i := slices.IndexFunc(node.Status.Addresses, internal); i >= 0 {
		m.Address = node.Status.Addresses[i].Address
	}
	return m
}

// findNode returns nil for a Node that does not exist.
func findNode(ctx context.Context, client *kube.Client, name string) (*corev1.Node, error) {
	node, err := client.Node(ctx, name)
	if apierrors.IsNotFound(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return node, nil
}

func passwordRef(node string) kube.Ref { return kube.System("secrets", node+".node-password.k3s") }

// sweep deletes a node's objects, and does not wait for them to go.
func sweep(ctx context.Context, client *kube.Client, name string) error {
	for _, ref := range []kube.Ref{
		kube.NodeRef(name),
		{APIVersion: "coordination.k8s.io/v1", Resource: "leases", Namespace: corev1.NamespaceNodeLease, Name: name},
		passwordRef(name),
	} {
		if err := client.Delete(ctx, ref); err != nil {
			return fmt.Errorf("delete %s/%s: %w", ref.Resource, ref.Name, err)
		}
	}
	return nil
}

func deleteNode(ctx context.Context, client *kube.Client, name string, force bool) error {
	var finalizers []string
	var failed error
	gone := func(ctx context.Context) (bool, error) {
		failed = client.Delete(ctx, kube.NodeRef(name))
		if failed != nil {
			return false, nil //nolint:nilerr // etcd may be choosing a new leader
		}
		node, err := findNode(ctx, client, name)
		if node != nil {
			finalizers = node.Finalizers
		}
		return node == nil && err == nil, nil
	}
	err := wait.PollUntilContextTimeout(ctx, poll, finalizerTimeout, true, gone)
	switch {
	case err == nil:
		return nil
	case len(finalizers) == 0:
		return cmp.Or(failed, err)
	case !force:
		return fmt.Errorf("it is held by the finalizer %s; fix what owns that, "+
			"or strip it with `prole-image remove %s --force`", strings.Join(finalizers, ", "), name)
	}
	strip := json.RawMessage(`{"metadata": {"finalizers": null}}`)
	if err := kube.Merge(ctx, client, kube.NodeRef(name), strip); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}
