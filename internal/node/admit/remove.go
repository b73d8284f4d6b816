package admit

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

const maxLoosePods = 50

// PlanRemoval says what the removal of a node means, or why it must not be.
func (s *Server) PlanRemoval(ctx context.Context, caller trust.Holder, r protocol.Removal,
) (protocol.RemovalPlan, error) {
	cluster, err := loadCluster(ctx, s.Client)
	if err != nil {
		return protocol.RemovalPlan{}, err
	}
	return s.planRemoval(ctx, cluster, caller, r.Name)
}

func (s *Server) planRemoval(ctx context.Context, cluster clusterRecord, caller trust.Holder, name string,
) (plan protocol.RemovalPlan, err error) {
	if err := s.mayRemove(ctx, cluster, caller, name); err != nil {
		return plan, err
	}
	plan.Role = config.RoleAgent
	etcd, err := s.quorum().members(ctx)
	if err != nil {
		return plan, err
	}
	if cluster.Slots.Filled().Index(name) >= 0 || slices.ContainsFunc(etcd, named(name)) {
		voters := askVoters(ctx, s.Etcd, etcd)
		// One that is down adds nothing to the quorum, and may be what holds the other removal up.
		up := slices.Contains(voters, election.Voter{Name: name, Up: true})
		if up && cluster.Leaving != "" && cluster.Leaving != name {
			return plan, unfinished(cluster.Leaving)
		}
		if err := election.MayRemove(voters, name); err != nil {
			return plan, err
		}
		wanted := stopLock{Server: name, By: caller.Name, Taken: s.now()}
		if err := lockIsFree(ctx, s.Client, wanted, voters); err != nil {
			return plan, err
		}
		// One that is still joining counts too, since k3s may give it a vote at any moment.
		others := slices.DeleteFunc(voters, func(v election.Voter) bool { return v.Name == name })
		loss, _ := election.Without(append(others, election.Voter{Name: name}), name)
		plan.Role, plan.Needed, plan.Voters = config.RoleServer, loss == election.Needed, len(others)
	}
	pods, err := s.Client.PodsOn(ctx, name)
	for _, pod := range pods {
		running := pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed
		if metav1.GetControllerOf(&pod) == nil && running && len(plan.LoosePods) < maxLoosePods {
			plan.LoosePods = append(plan.LoosePods, pod.Namespace+"/"+pod.Name)
		}
	}
	return plan, err
}

// mayRemove lets the operator remove any node that the cluster knows, and a member only itself.
func (s *Server) mayRemove(ctx context.Context, cluster clusterRecord, caller trust.Holder, name string) error {
	if err := checkName(name); err != nil {
		return err
	}
	rec, err := loadNode(ctx, s.Client, name)
	if err != nil {
		return err
	}
	node, err := findNode(ctx, s.Client, name)
	unknown := node == nil && rec.Value.Key == "" && cluster.Slots.Filled().Index(name) < 0
	switch {
	case err != nil:
		return err
	case caller.Kind == trust.KindOperator && unknown && !rec.Value.Removed:
		return fmt.Errorf("the cluster has no node named %s; `prole-image status` lists them", name)
	case caller.Kind == trust.KindOperator:
		return nil
	// A member that has left already may ask again.
	case caller.ClusterID != s.Identity.ID() || caller.Name != name || rec.Value.Key != caller.KeyID && !unknown:
		return errors.New("a member may remove only itself")
	}
	return nil
}

func unfinished(name string) error {
	return fmt.Errorf("the removal of %[1]s is not finished; run `prole-image remove %[1]s` again", name)
}

// BeginRemoval bars a node from enrolling. Only one working server at a time gets so far,
// since two removals that are each safe can break the quorum together.
func (s *Server) BeginRemoval(ctx context.Context, caller trust.Holder, r protocol.Removal,
) (plan protocol.RemovalPlan, err error) {
	if err := s.lockRemoval(ctx, caller, r); err != nil {
		return plan, err
	}
	if _, err := updateCluster(ctx, s.Client, func(c *clusterRecord) (err error) {
		plan, err = s.planRemoval(ctx, *c, caller, r.Name)
		if plan.Role == config.RoleServer && c.Leaving == "" {
			c.Leaving = r.Name
		}
		return err
	}); err != nil {
		return plan, err
	}
	if caller.Kind != trust.KindOperator {
		return plan, nil // it leaves of its own will, and may come back
	}
	return plan, bar(ctx, s.Client, r.Name)
}

func bar(ctx context.Context, client *kube.Client, name string) error {
	if _, err := kube.Update(ctx, client, nodeRecordName(name), func(n *nodeRecord) error {
		if !n.Removed {
			n.Removed, n.Waiting = true, nil
		}
		return nil
	}); err != nil {
		return err
	}
	return errors.Join(endTokens(ctx, client, name), RefuseRemoved(ctx, client))
}

// FinishRemoval takes a node out of etcd and the API, and frees its slot.
func (s *Server) FinishRemoval(ctx context.Context, caller trust.Holder, r protocol.Removal) error {
	// Servers may have gone down since it began.
	if _, err := s.BeginRemoval(ctx, caller, r); err != nil {
		return err
	}
	if err := s.quorum().remove(ctx, r.Name, r.Force); err != nil {
		return err
	}
	_, err := updateCluster(ctx, s.Client, func(c *clusterRecord) error {
		c.vacate(r.Name)
		return nil
	})
	if err != nil || caller.Kind == trust.KindOperator {
		return err
	}
	if err := endTokens(ctx, s.Client, r.Name); err != nil {
		return err
	}
	// The name is free for the machine's next key, unless the operator has removed it too.
	_, err = kube.Update(ctx, s.Client, nodeRecordName(r.Name), func(n *nodeRecord) error {
		*n = nodeRecord{Removed: n.Removed, Former: n.Former}
		return nil
	})
	return err
}

// vacate leaves the slot of this name, if there is one, for the operator to give away.
func (c *clusterRecord) vacate(name string) {
	if i := c.Slots.Index(name); i >= 0 {
		c.Slots[i] = election.Slot{Name: name}
	}
	if c.Leaving == name {
		c.Leaving = ""
	}
}
