package admit

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Voter is the Node condition by which k3s shows a full member of etcd.
const Voter = "EtcdIsVoter"

// Open notes in its seat where this server is and what it runs, and returns all
// the seats. The founder takes the first one so, and brings the revocations with it.
func (d *Server) Open(ctx context.Context, self trust.Holder, revoked int) (election.Slots, error) {
	cluster, err := update(ctx, d.Client, clusterRecordName, func(c *clusterRecord) error {
		if c.RestoreNumber < d.Restored.Number() {
			if err := d.unseat(ctx, c.Slots, self.Name); err != nil {
				return err
			}
			c.Slots, c.Leaving, c.RestoreNumber, revoked = nil, "", d.Restored.RestoreNumber, max(revoked, c.Revoked)
			c.History.Until = time.Time{}
		}
		if len(c.Slots) == 0 {
			c.AllLogins = c.RestoreNumber == 0 // a new cluster knows every kubeconfig that it has issued
			if err := bind(ctx, d.Client, self.Name, self.KeyID, self.Role, d.now()); err != nil {
				return err
			}
			c.Slots, c.Revoked = election.Slots{{Name: self.Name, Key: self.KeyID, Taken: d.now()}}, revoked
		}
		if i := c.Slots.Index(self.Name); i >= 0 && c.Slots[i].Key == self.KeyID {
			c.Slots[i].Address, c.Slots[i].K3s = d.Address, d.K3sVersion
		}
		return nil
	})
	return cluster.Slots, err
}

// unseat forgets the servers that a backup knew. None of them is in the restored etcd, so each
// that has survived joins as a new one. The restored server's Node may be there, with another machine's password.
func (d *Server) unseat(ctx context.Context, seats election.Slots, self string) error {
	for _, s := range seats.Filled() {
		if s.Name == self {
			continue
		}
		record := kube.Ref{APIVersion: "v1", Resource: "configmaps", Namespace: metav1.NamespaceSystem, Name: nodeRecordName(s.Name)}
		if err := errors.Join(d.sweep(ctx, s.Name), d.Client.Delete(ctx, record)); err != nil {
			return err
		}
	}
	return d.Client.Delete(ctx, passwordRef(self))
}

func (d *Server) now() time.Time { return d.Now().UTC().Truncate(time.Second) }

// seat claims a seat for who. An outcome that only time changes is an error.
func (d *Server) seat(ctx context.Context, who holder) (election.Outcome, error) {
	cluster, err := load[clusterRecord](ctx, d.Client, clusterRecordName)
	if err != nil {
		return 0, err
	}
	var voters []string
	if seats := cluster.Value.Slots; len(seats) < d.Settings.Servers {
		for _, s := range seats.Filled() {
			if node, err := d.node(ctx, s.Name); err != nil {
				return 0, err
			} else if node != nil && kube.Holds(node, Voter) {
				voters = append(voters, s.Name)
			}
		}
	}
	seats, outcome, ahead := cluster.Value.Slots.Claim(election.Slot{Name: who.Name, Key: who.Key}, d.Settings.Servers, voters, d.now())
	if outcome == election.Queued {
		return 0, reason.ServerStarting.Errorf("Servers join one at a time, and %s is not yet a voting member.", ahead)
	}
	cluster.Value.Slots = seats
	return outcome, cluster.swap(ctx, d.Client)
}

// spareSeat finds the seat that the operator's approval would give an applicant: that of its name; or,
// once none is new, a removed server's. It is -1 for none. Another server's is freed only by its removal.
func (d *Server) spareSeat(seats election.Slots, name string, role config.Role) (int, error) {
	if role == config.RoleAgent {
		return -1, nil
	}
	if i := seats.Index(name); i >= 0 || len(seats) < d.Settings.Servers {
		return i, nil
	}
	if i := slices.IndexFunc(seats, election.Slot.Vacant); i >= 0 || role != config.RoleServer {
		return i, nil
	}
	return -1, fmt.Errorf("each of the %d seats has a server; "+
		"to replace a dead one, run `prole-image remove` for it first", len(seats))
}

// oldestK3s is the version that no other node may be newer than.
func (d *Server) oldestK3s(seats election.Slots) string {
	oldest, err := k3srelease.ParseVersion(d.K3sVersion)
	if err != nil {
		return d.K3sVersion
	}
	for _, s := range seats.Filled() {
		if v, err := k3srelease.ParseVersion(s.K3s); err == nil && v.Compare(oldest) < 0 {
			oldest = v
		}
	}
	return oldest.String()
}
