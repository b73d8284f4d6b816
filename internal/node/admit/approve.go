package admit

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// Applicant describes the machine that waits under a name.
func (s *Server) Applicant(ctx context.Context, name string) (a protocol.Applicant, err error) {
	if err := checkName(name); err != nil {
		return a, err
	}
	rec, err := loadNode(ctx, s.Client, name)
	if err != nil {
		return a, err
	}
	waiting := rec.Value.Waiting
	if waiting == nil {
		return a, fmt.Errorf("no machine waits for approval under the name %s", name)
	}
	node, err := findNode(ctx, s.Client, name)
	if err != nil {
		return a, err
	}
	if node != nil && kube.Holds(node, corev1.NodeReady) {
		return a, fmt.Errorf("the Node %s is Ready, so another machine seems to be using the name; "+
			"if that one has only just been powered off, try again in a minute", name)
	}
	cluster, err := loadCluster(ctx, s.Client)
	if err != nil {
		return a, err
	}
	if cluster.Leaving == name {
		return a, unfinished(name)
	}
	for _, slot := range cluster.Slots {
		if slot.Name == name && slot.Address.IsValid() && s.Up(ctx, name, slot.Address) {
			return a, fmt.Errorf("the server %s is up at %s, so another machine is using the name", name, slot.Address)
		}
		// It could become a voter after the approval, and then take the quorum with it.
		joining := !slot.Address.IsValid() && s.now().Sub(slot.Taken).Abs() < election.JoinTimeout
		if slot.Name == name && slot.Key != waiting.Key && joining {
			return a, fmt.Errorf("another machine is still joining as the server %s; wait for it, or remove it", name)
		}
	}
	// Approval takes the name out of etcd, which is safe for the quorum only with a member that is down.
	if votes, err := s.quorum().votes(ctx, name); err != nil {
		return a, err
	} else if votes {
		return a, fmt.Errorf("the server %s still votes in etcd, so another machine is using the name", name)
	}
	slot, err := freeSlot(cluster.Slots, s.Settings.Servers, name, waiting.Role)
	serves := slot >= 0 || waiting.Role != config.RoleAgent && len(cluster.Slots) < s.Settings.Servers
	return protocol.Applicant{
		Name: name, Key: waiting.Key, Role: waiting.Role, Replaces: node != nil, Slot: serves,
		NewKey: rec.Value.Key != "" && rec.Value.Key != waiting.Key,
	}, err
}

// Approve gives the name to the applicant that the operator was shown, and to no later one.
func (s *Server) Approve(ctx context.Context, shown protocol.Applicant) error {
	a, err := s.Applicant(ctx, shown.Name)
	if err != nil {
		return err
	}
	if a.Key != shown.Key || a.Role != shown.Role {
		return fmt.Errorf("another machine has since asked for the name %s; nothing was changed", shown.Name)
	}
	if err := s.quorum().remove(ctx, a.Name, false); err != nil {
		return err
	}
	role := a.Role
	if _, err := updateCluster(ctx, s.Client, func(c *clusterRecord) error {
		i, err := freeSlot(c.Slots, s.Settings.Servers, a.Name, a.Role)
		switch {
		case err != nil:
			return err
		case i < 0:
			role = a.Role
			c.vacate(a.Name) // an agent has taken a server's name
			return nil
		}
		role, c.Slots[i] = config.RoleServer, election.Slot{Name: a.Name, Key: a.Key, Taken: s.now()}
		return nil
	}); err != nil {
		return err
	}
	return kube.Retry(func() error { return bind(ctx, s.Client, a.Name, a.Key, role, s.now()) })
}
