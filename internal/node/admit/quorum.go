package admit

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/election"
)

const (
	poll = 500 * time.Millisecond
	// memberTimeout covers the election of k3s's controllers, if the server that goes had them.
	memberTimeout = 2 * time.Minute
	// removalFor is how long a removal holds the lock on stops.
	removalFor = 10 * time.Minute
	// finalizerTimeout is how long other software has to let a Node go.
	finalizerTimeout = 30 * time.Second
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

// quorum is etcd's members, by the names of their Nodes.
type quorum struct {
	client *kube.Client
	// etcd is nil in a cluster of one server, which has no members.
	etcd Etcd
}

func (s *Server) quorum() quorum {
	if s.Settings.Servers == 1 {
		return quorum{client: s.Client}
	}
	return quorum{s.Client, s.Etcd}
}

func (q quorum) members(ctx context.Context) (members []etcdMember, _ error) {
	if q.etcd == nil {
		return nil, nil
	}
	listed, err := q.etcd.Members(ctx)
	if err != nil {
		return nil, err
	}
	// An agent can write its own annotations, but not the label of a server.
	servers, err := serverNodes(ctx, q.client)
	if err != nil {
		return nil, err
	}
	for _, m := range listed {
		members = append(members, etcdMember{m, m.Node(servers)})
	}
	return members, nil
}

func named(node string) func(etcdMember) bool {
	return func(m etcdMember) bool { return m.node == node }
}

// askVoters asks each member's etcd itself, since its Node is Ready for a while after its death.
func askVoters(ctx context.Context, etcd Etcd, members []etcdMember) []election.Voter {
	members = slices.DeleteFunc(slices.Clone(members), func(m etcdMember) bool { return m.IsLearner })
	voters := make([]election.Voter, len(members))
	var asked sync.WaitGroup
	for i, m := range members {
		asked.Go(func() { voters[i] = election.Voter{Name: m.node, Up: etcd.Check(ctx, m.Address()) == nil} })
	}
	asked.Wait()
	return voters
}

// remove takes a name out of etcd, and only then deletes its Node and the two objects that go with it.
func (q quorum) remove(ctx context.Context, name string, force bool) error {
	if err := q.removeMember(ctx, name); err != nil {
		return fmt.Errorf("remove %s from etcd: %w", name, err)
	}
	if err := deleteNode(ctx, q.client, name, force); err != nil {
		return fmt.Errorf("delete the Node %s: %w", name, err)
	}
	return sweep(ctx, q.client, name)
}

// removeMember has k3s do it, which acts on a Node's annotations. A member that has no Node is given one.
func (q quorum) removeMember(ctx context.Context, name string) error {
	members, err := q.members(ctx)
	i := slices.IndexFunc(members, named(name))
	if i < 0 {
		return err
	}
	request := metav1.PartialObjectMetadata{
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
	if err := kube.Apply(ctx, q.client, kube.NodeRef(name), request); err != nil {
		return err
	}
	gone := func(ctx context.Context) (bool, error) {
		members, err := q.members(ctx)
		return err == nil && !slices.ContainsFunc(members, named(name)), nil // etcd may be choosing a new leader
	}
	if wait.PollUntilContextTimeout(ctx, poll, memberTimeout, false, gone) != nil {
		return fmt.Errorf("k3s has not done it within %v; read `prole-image logs` of the other servers, and try again",
			memberTimeout)
	}
	return nil
}

// votes reports whether etcd has a working voter of this name.
func (q quorum) votes(ctx context.Context, name string) (bool, error) {
	members, err := q.members(ctx)
	members = slices.DeleteFunc(members, func(m etcdMember) bool { return m.node != name })
	return slices.Contains(askVoters(ctx, q.etcd, members), election.Voter{Name: name, Up: true}), err
}

// stay calls off a server's own removal: it runs again, so its reset was given up. It must still be in etcd.
func (q quorum) stay(ctx context.Context, cluster clusterRecord, name string) (clusterRecord, error) {
	if members, err := q.members(ctx); !slices.ContainsFunc(members, named(name)) {
		return cluster, err
	}
	return updateCluster(ctx, q.client, func(c *clusterRecord) error {
		if c.Leaving == name {
			c.Leaving = ""
		}
		return nil
	})
}
