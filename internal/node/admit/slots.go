package admit

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Voter is the Node condition by which k3s shows a full member of etcd.
const Voter = "EtcdIsVoter"

// Open notes in its slot where this server is and what it runs, and returns all
// the slots. The first server takes its slot so, and brings the revocations with it.
func (s *Server) Open(ctx context.Context, self trust.Holder, revoked int) (election.Slots, error) {
	cluster, err := updateCluster(ctx, s.Client, func(c *clusterRecord) error {
		var kept election.Slots
		if c.RestoreNumber < s.Restored.Number() {
			var lost election.Slots
			for _, slot := range c.Slots {
				stays := slices.Contains(s.Rejoining, slot.Key) && slot.Name != c.Leaving
				if stays && len(kept)+1 < s.Settings.Servers {
					slot.Taken = s.now()
					kept = append(kept, slot)
				} else {
					lost = append(lost, slot)
				}
			}
			if err := forgetServers(ctx, s.Client, lost, self.Name); err != nil {
				return err
			}
			c.Slots, c.Leaving, c.RestoreNumber, revoked = nil, "", s.Restored.RestoreNumber, max(revoked, c.Revoked)
			c.History.Until = time.Time{}
		}
		if len(c.Slots) == 0 {
			c.AllLogins = c.RestoreNumber == 0 // a new cluster knows every kubeconfig that it has issued
			if err := bind(ctx, s.Client, self.Name, self.KeyID, self.Role, s.now()); err != nil {
				return err
			}
			own := election.Slot{Name: self.Name, Key: self.KeyID, Taken: s.now()}
			c.Slots, c.Revoked = slices.Insert(kept, 0, own), revoked
		}
		if i := c.Slots.Index(self.Name); i >= 0 && c.Slots[i].Key == self.KeyID {
			c.Slots[i].Address, c.Slots[i].K3s = s.Address, s.K3sVersion
		}
		return nil
	})
	return cluster.Slots, err
}

// forgetServers forgets servers that a backup, or a recovered etcd, knew. None of them is a member now, so each
// that has survived joins as a new one. The restored server's Node may be there, with another machine's password.
func forgetServers(ctx context.Context, client *kube.Client, slots election.Slots, self string) error {
	for _, s := range slots.Filled() {
		if s.Name == self {
			continue
		}
		record := kube.System("configmaps", nodeRecordName(s.Name))
		if err := errors.Join(sweep(ctx, client, s.Name), client.Delete(ctx, record)); err != nil {
			return err
		}
	}
	return client.Delete(ctx, passwordRef(self))
}

// claimSlot claims a slot for who. An outcome that only time changes is an error.
func (s *Server) claimSlot(ctx context.Context, who holder) (election.Outcome, error) {
	cluster, err := kube.Load[clusterRecord](ctx, s.Client, clusterRecordName)
	if err != nil {
		return 0, err
	}
	var voters []string
	if slots := cluster.Value.Slots; len(slots) < s.Settings.Servers {
		for _, slot := range slots.Filled() {
			if node, err := findNode(ctx, s.Client, slot.Name); err != nil {
				return 0, err
			} else if node != nil && kube.Holds(node, Voter) {
				voters = append(voters, slot.Name)
			}
		}
	}
	wanted := election.Slot{Name: who.Name, Key: who.Key}
	slots, outcome, ahead := cluster.Value.Slots.Claim(wanted, s.Settings.Servers, voters, s.now())
	if outcome == election.Queued {
		return 0, reason.ServerStarting.Errorf("Servers join one at a time, and %s is not yet a voting member.", ahead)
	}
	cluster.Value.Slots = slots
	return outcome, cluster.Swap(ctx)
}

// freeSlot finds the slot that the operator's approval would give an applicant: that of its name; or,
// once none is new, a removed server's. It is -1 for none. Another server's is freed only by its removal.
func freeSlot(slots election.Slots, servers int, name string, role config.Role) (int, error) {
	if role == config.RoleAgent {
		return -1, nil
	}
	if i := slots.Index(name); i >= 0 || len(slots) < servers {
		return i, nil
	}
	if i := slices.IndexFunc(slots, election.Slot.Vacant); i >= 0 || role != config.RoleServer {
		return i, nil
	}
	return -1, fmt.Errorf("each of the %d server slots is filled; "+
		"to replace a dead one, run `prole-image remove` for it first", len(slots))
}

// oldestK3s is the version that no other node may be newer than.
func oldestK3s(own string, slots election.Slots) string {
	oldest, err := k3srelease.ParseVersion(own)
	if err != nil {
		return own
	}
	for _, s := range slots.Filled() {
		if v, err := k3srelease.ParseVersion(s.K3s); err == nil && v.Compare(oldest) < 0 {
			oldest = v
		}
	}
	return oldest.String()
}
