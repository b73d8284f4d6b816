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
	"github.com/prole-image/prole-image/internal/shared/revision"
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

// applyLabels gives a Node the labels and taints of the revision that its machine has taken, since k3s never removes
// a label and sets taints only once. They come from the revision, so a node cannot shed one that an administrator set.
func applyLabels(ctx context.Context, s *Server, rec *kube.Record[nodeRecord], node *corev1.Node,
	want protocol.CheckInRequest,
) error {
	if rec.Value.Key == "" {
		return nil
	}
	if rec.Value.LabelsAndTaints == nil {
		rec.Value.LabelsAndTaints = &want.Own
	}
	// Without the file, this is left to a later check-in.
	if r, err := s.Revisions.Read(want.Applied); err == nil && r.Number > rec.Value.LabelledAt {
		wanted, err := labelsOf(r, node.Name, want.Match)
		if err != nil {
			return err
		}
		patch := diffLabels(node, *rec.Value.LabelsAndTaints, wanted)
		if err := kube.Merge(ctx, s.Client, kube.NodeRef(node.Name), patch); err != nil {
			return err
		}
		rec.Value.LabelsAndTaints, rec.Value.LabelledAt = &wanted, r.Number
	}
	return rec.Swap(ctx)
}

func labelsOf(r revision.Revision, name, match string) (protocol.LabelsAndTaints, error) {
	cfg, err := r.Open()
	if err != nil {
		return protocol.LabelsAndTaints{}, err
	}
	entry := config.FindNode(cfg.Nodes, name, match)
	return protocol.LabelsAndTaints{Labels: entry.Labels, Taints: entry.Taints}, nil
}

type labelsPatch struct {
	Metadata struct {
		// ResourceVersion is there because the list of taints is replaced whole.
		ResourceVersion string             `json:"resourceVersion"`
		Labels          map[string]*string `json:"labels"`
	} `json:"metadata"`
	Spec struct {
		Taints []corev1.Taint `json:"taints"`
	} `json:"spec"`
}

// diffLabels changes only what differs between was and is.
func diffLabels(node *corev1.Node, was, is protocol.LabelsAndTaints) (patch labelsPatch) {
	patch.Metadata.ResourceVersion, patch.Metadata.Labels = node.ResourceVersion, map[string]*string{}
	for key := range was.Labels {
		if _, stays := is.Labels[key]; !stays {
			patch.Metadata.Labels[key] = nil
		}
	}
	for key, value := range is.Labels {
		if old, had := was.Labels[key]; !had || old != value {
			patch.Metadata.Labels[key] = &value
		}
	}
	taints := slices.Clone(node.Spec.Taints)
	for _, text := range slices.Concat(was.Taints, is.Taints) {
		if comes := slices.Contains(is.Taints, text); !comes || !slices.Contains(was.Taints, text) {
			pair, effect, _ := strings.Cut(text, ":")
			key, value, _ := strings.Cut(pair, "=")
			taint := corev1.Taint{Key: key, Value: value, Effect: corev1.TaintEffect(effect)}
			taints = slices.DeleteFunc(taints, func(t corev1.Taint) bool { return t.MatchTaint(&taint) })
			if comes {
				taints = append(taints, taint)
			}
		}
	}
	patch.Spec.Taints = taints
	return patch
}
