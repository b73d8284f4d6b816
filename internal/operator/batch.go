package operator

import (
	"cmp"
	"context"
	"slices"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// stopsPods is false for a restart of k3s alone, through which containers run on.
func (t Target) stopsPods() bool {
	return !t.Preview.Empty() && (t.Preview.Reboot || t.Preview.Interrupts)
}

// order puts the servers first, then one agent for each kind of change, and last those whose pods must stop.
func (a *Applying) order() {
	tried := map[string]bool{}
	for i, t := range a.Nodes {
		// An older release does not tell the kind.
		if kind := cmp.Or(t.Preview.Kind, t.Name); !t.peer.Holder.IsServer() && !t.Preview.Empty() && !tried[kind] {
			a.Nodes[i].first, tried[kind] = true, true
		}
	}
	turn := func(t Target) int {
		return slices.Index([]bool{t.peer.Holder.IsServer(), t.first, !t.stopsPods(), true}, true)
	}
	slices.SortStableFunc(a.Nodes, func(x, y Target) int { return cmp.Compare(turn(x), turn(y)) })
}

// batchSize is how many of the nodes that are left go next. Where their pods stop, it asks for the budgets
// as they are now, and without an answer takes one node.
func (a *Applying) batchSize(ctx context.Context, left []Target, how Rolling) int {
	size := largestBatch(a.Nodes, left, how.MaxUnavailable)
	if size == 1 || !left[0].stopsPods() {
		return size
	}
	budgets, err := protocol.ListBudgets.Call(ctx, a.op.Credential, a.cluster.server, protocol.None{})
	if err != nil {
		return 1
	}
	return withinBudgets(left[:size], budgets)
}

// largestBatch is half of the agents, or a quarter where their pods stop, unless the user has given a limit.
func largestBatch(all, left []Target, limit int) int {
	next := left[0]
	if next.peer.Holder.IsServer() || next.first {
		return 1
	}
	agents := len(all) - slices.IndexFunc(all, func(t Target) bool { return !t.peer.Holder.IsServer() })
	share := agents / 2
	if next.stopsPods() {
		share = agents / 4
	}
	if i := slices.IndexFunc(left, func(t Target) bool { return t.stopsPods() != next.stopsPods() }); i >= 0 {
		left = left[:i]
	}
	return min(len(left), cmp.Or(limit, share, 1))
}

// withinBudgets is how many of the nodes can lose their pods at once. A drain gives up at its deadline, so none may
// have to wait for another node's return. The first is always taken: alone, it waits as for any reboot.
func withinBudgets(nodes []Target, budgets []protocol.Budget) int {
	evicted := make([]int, len(budgets))
	for n, t := range nodes {
		for i, b := range budgets {
			if evicted[i] += b.Pods[t.Name]; evicted[i] > b.Allowed {
				return max(n, 1)
			}
		}
	}
	return len(nodes)
}
