package admit

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
)

const (
	poll = 500 * time.Millisecond
	// memberPatience covers the election of k3s's controllers, if the server that goes had them.
	memberPatience = 2 * time.Minute
	// removalFor is how long a removal holds the lock on stops.
	removalFor = 10 * time.Minute
	// finalizerPatience is how long other software has to let a Node go.
	finalizerPatience = 30 * time.Second
)

// Etcd is what a server can ask of etcd; see package k3s.
type Etcd interface {
	Members(context.Context) ([]k3s.EtcdMember, error)
	Check(ctx context.Context, member netip.Addr) error
}

type etcdMember struct {
	k3s.EtcdMember
	node string
}

// etcdMembers is empty for a cluster of one server, which has no etcd.
func (d *Server) etcdMembers(ctx context.Context) (members []etcdMember, _ error) {
	if d.Settings.Servers == 1 {
		return nil, nil
	}
	listed, err := d.Etcd.Members(ctx)
	if err != nil {
		return nil, err
	}
	nodes, err := kube.Get[corev1.NodeList](ctx, d.Client, nodeRef(""))
	if err != nil {
		return nil, err
	}
	// An agent can write its own annotations, but not this label.
	servers := slices.DeleteFunc(nodes.Items, func(node corev1.Node) bool { return memberOf(&node).Role != config.RoleServer })
	for _, m := range listed {
		members = append(members, etcdMember{m, m.Node(servers)})
	}
	return members, nil
}

func named(node string) func(etcdMember) bool {
	return func(m etcdMember) bool { return m.node == node }
}

// voters asks each member's etcd itself, since its Node is Ready for a while after its death.
func (d *Server) voters(ctx context.Context, members []etcdMember) []election.Voter {
	members = slices.DeleteFunc(slices.Clone(members), func(m etcdMember) bool { return m.IsLearner })
	voters := make([]election.Voter, len(members))
	var asked sync.WaitGroup
	for i, m := range members {
		asked.Go(func() { voters[i] = election.Voter{Name: m.node, Up: d.Etcd.Check(ctx, m.Address()) == nil} })
	}
	asked.Wait()
	return voters
}

// expel takes a name out of etcd, and only then deletes its Node and the two objects that go with it.
func (d *Server) expel(ctx context.Context, name string, force bool) error {
	if err := d.removeMember(ctx, name); err != nil {
		return fmt.Errorf("remove %s from etcd: %w", name, err)
	}
	if err := d.deleteNode(ctx, name, force); err != nil {
		return fmt.Errorf("delete the Node %s: %w", name, err)
	}
	return d.sweep(ctx, name)
}

func passwordRef(node string) kube.Ref {
	return kube.Ref{APIVersion: "v1", Resource: "secrets", Namespace: metav1.NamespaceSystem, Name: node + ".node-password.k3s"}
}

// sweep deletes a node's objects, and does not wait for them to go.
func (d *Server) sweep(ctx context.Context, name string) error {
	for _, ref := range []kube.Ref{
		nodeRef(name),
		{APIVersion: "coordination.k8s.io/v1", Resource: "leases", Namespace: corev1.NamespaceNodeLease, Name: name},
		passwordRef(name),
	} {
		if err := d.Client.Delete(ctx, ref); err != nil {
			return fmt.Errorf("delete %s/%s: %w", ref.Resource, ref.Name, err)
		}
	}
	return nil
}

// removeMember has k3s do it, which acts on a Node's annotations. A member that has no Node is given one.
func (d *Server) removeMember(ctx context.Context, name string) error {
	members, err := d.etcdMembers(ctx)
	i := slices.IndexFunc(members, named(name))
	if i < 0 {
		return err
	}
	order := metav1.PartialObjectMetadata{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Node"},
		ObjectMeta: metav1.ObjectMeta{
			Name:   name,
			Labels: map[string]string{k3s.RolePrefix + "etcd": "true"},
			Annotations: map[string]string{
				k3s.MemberAnnotation:              members[i].Name,
				"etcd.k3s.cattle.io/node-address": members[i].Address().String(),
				"etcd.k3s.cattle.io/remove":       "true",
			},
		},
	}
	if err := kube.Apply(ctx, d.Client, nodeRef(name), order); err != nil {
		return err
	}
	if wait.PollUntilContextTimeout(ctx, poll, memberPatience, false, func(ctx context.Context) (bool, error) {
		members, err := d.etcdMembers(ctx)
		return err == nil && !slices.ContainsFunc(members, named(name)), nil // etcd may be choosing a new leader
	}) != nil {
		return fmt.Errorf("k3s has not done it within %v; read `prole-image logs` of the other servers, and try again", memberPatience)
	}
	return nil
}

func (d *Server) deleteNode(ctx context.Context, name string, force bool) error {
	var finalizers []string
	var failed error
	gone := func(ctx context.Context) (bool, error) {
		if failed = d.Client.Delete(ctx, nodeRef(name)); failed != nil {
			return false, nil //nolint:nilerr // etcd may be choosing a new leader
		}
		node, err := d.node(ctx, name)
		if node != nil {
			finalizers = node.Finalizers
		}
		return node == nil && err == nil, nil
	}
	switch err := wait.PollUntilContextTimeout(ctx, poll, finalizerPatience, true, gone); {
	case err == nil:
		return nil
	case len(finalizers) == 0:
		return cmp.Or(failed, err)
	case !force:
		return fmt.Errorf("it is held by the finalizer %s; mend what owns that, or strip it with `prole-image remove %s --force`",
			strings.Join(finalizers, ", "), name)
	}
	if err := kube.Merge(ctx, d.Client, nodeRef(name), json.RawMessage(`{"metadata": {"finalizers": null}}`)); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}
