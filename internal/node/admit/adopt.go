package admit

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// unadopted is the key in the slot of a server that runs, and is not ours yet.
const unadopted = "unadopted"

// Inherit reports whether a server is the first of its cluster to be adopted, and so is to make the identity.
// That server gives every other one a slot, so that no new machine takes it.
func Inherit(ctx context.Context, client *kube.Client, name, key string) (first bool, _ error) {
	cluster, err := updateCluster(ctx, client, func(c *clusterRecord) error {
		if len(c.Slots) > 0 {
			return nil
		}
		servers, err := serverNodes(ctx, client)
		c.Adopter, c.Slots = key, election.Slots{{Name: name, Key: key}}
		for _, node := range servers {
			if node.Name != name {
				c.Slots = append(c.Slots, election.Slot{Name: node.Name, Key: unadopted})
			}
		}
		return err
	})
	if err != nil || cluster.Adopter != key {
		return false, err
	}
	return true, bind(ctx, client, name, key, config.RoleServer, time.Time{})
}

// adopt gives a name to the machine that already runs its Node. Nobody need approve what is in the cluster.
func (s *Server) adopt(ctx context.Context, who holder, req protocol.Enrolment) error {
	if req.Role == config.RoleAuto {
		return errors.New("an adopted machine keeps its role")
	}
	if err := s.K3s.Kubelet().CheckProof(req.Proof, req.CSR, who.Name, req.Role == config.RoleServer); err != nil {
		return fmt.Errorf("this machine cannot be adopted: %w", err)
	}
	rec, err := loadNode(ctx, s.Client, who.Name)
	if err != nil {
		return err
	}
	node, err := findNode(ctx, s.Client, who.Name)
	switch {
	case err != nil:
		return err
	case node == nil || rec.Value.Removed:
		return fmt.Errorf("the cluster has no Node %s", who.Name)
	case rec.Value.Key != "" && rec.Value.Key != who.Key:
		return fmt.Errorf("another machine is the member %s", who.Name)
	case memberOf(node).Role != req.Role:
		return fmt.Errorf("the Node %s is no %s", who.Name, req.Role)
	}
	rec.Value = nodeRecord{Key: who.Key, Role: req.Role, Granted: s.now()}
	err = rec.Swap(ctx)
	if err != nil || req.Role != config.RoleServer {
		return err
	}
	_, err = updateCluster(ctx, s.Client, func(c *clusterRecord) error {
		if i := c.Slots.Index(who.Name); i >= 0 {
			c.Slots[i].Key = who.Key
		} else {
			c.Slots = append(c.Slots, election.Slot{Name: who.Name, Key: who.Key})
		}
		return nil
	})
	return err
}
