package admit

import (
	"context"
	"slices"

	"github.com/prole-image/prole-image/internal/kube"
	"github.com/prole-image/prole-image/internal/reason"
)

// Voter is the Node condition by which k3s shows a full member of etcd.
const Voter = "EtcdIsVoter"

// seat reports whether who has a seat, and gives it one that has never been filled.
func (d *Desk) seat(ctx context.Context, who holder) (bool, error) {
	cluster, err := load[clusterRecord](ctx, d.Client, clusterRecordName)
	if err != nil {
		return false, err
	}
	seats := cluster.Value.Seats
	switch i := slices.IndexFunc(seats, func(s holder) bool { return s.Name == who.Name }); {
	case i >= 0 && seats[i] == who:
		return true, nil
	case i >= 0:
		return false, reason.ServerStarting.Errorf("Another machine is taking a seat under the name %s.", who.Name)
	case len(seats) >= d.Settings.Servers:
		return false, nil
	}
	// etcd takes one new member at a time.
	for _, s := range seats {
		if node, err := d.node(ctx, s.Name); err != nil {
			return false, err
		} else if node == nil || !kube.Holds(node, Voter) {
			return false, reason.ServerStarting.Errorf("Servers join one at a time, and %s is not yet a voting member.", s.Name)
		}
	}
	cluster.Value.Seats = append(seats, who)
	return true, cluster.swap(ctx, d.Client)
}

// reseat gives who the seat of its name, or else, if it must be a server and
// none is free, one whose Node has been deleted. It reports whether who has a seat now.
func (d *Desk) reseat(ctx context.Context, who holder, mustServe bool) (bool, error) {
	cluster, err := load[clusterRecord](ctx, d.Client, clusterRecordName)
	if err != nil {
		return false, err
	}
	seats := cluster.Value.Seats
	i := slices.IndexFunc(seats, func(s holder) bool { return s.Name == who.Name })
	if i < 0 && (!mustServe || len(seats) < d.Settings.Servers) {
		return false, nil
	}
	for j := 0; i < 0 && j < len(seats); j++ {
		if node, err := d.node(ctx, seats[j].Name); err != nil {
			return false, err
		} else if node == nil {
			i = j
		}
	}
	if i < 0 {
		return false, reason.NoSeat.Errorf("Each of the %d seats has a Node.", len(seats))
	}
	seats[i] = who
	return true, cluster.swap(ctx, d.Client)
}
