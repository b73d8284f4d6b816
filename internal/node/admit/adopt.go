package admit

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// unadopted is the key in the seat of a server that runs, and is not ours yet.
const unadopted = "unadopted"

// Inherit reports whether a server is the first of its cluster to be adopted, and so is to make the identity.
// That server gives every other one a seat, so that no new card takes it.
func Inherit(ctx context.Context, client *kube.Client, name, key string) (first bool, _ error) {
	cluster, err := update(ctx, client, clusterRecordName, func(c *clusterRecord) error {
		if len(c.Slots) > 0 {
			return nil
		}
		nodes, err := kube.Get[corev1.NodeList](ctx, client, nodeRef(""))
		c.Adopter, c.Slots = key, election.Slots{{Name: name, Key: key}}
		for _, node := range nodes.Items {
			if memberOf(&node).Role == config.RoleServer && node.Name != name {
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
func (d *Server) adopt(ctx context.Context, who holder, req protocol.Enrolment) error {
	if req.Role == config.RoleAuto {
		return errors.New("an adopted machine keeps its role")
	}
	if err := d.K3s.Kubelet().CheckProof(req.Proof, req.CSR, who.Name, req.Role == config.RoleServer); err != nil {
		return fmt.Errorf("this machine cannot be adopted: %w", err)
	}
	rec, err := load[nodeRecord](ctx, d.Client, nodeRecordName(who.Name))
	if err != nil {
		return err
	}
	node, err := d.node(ctx, who.Name)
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
	rec.Value = nodeRecord{Key: who.Key, Role: req.Role, Granted: d.now()}
	if err := rec.swap(ctx, d.Client); err != nil || req.Role != config.RoleServer {
		return err
	}
	_, err = update(ctx, d.Client, clusterRecordName, func(c *clusterRecord) error {
		if i := c.Slots.Index(who.Name); i >= 0 {
			c.Slots[i].Key = who.Key
		} else {
			c.Slots = append(c.Slots, election.Slot{Name: who.Name, Key: who.Key})
		}
		return nil
	})
	return err
}
