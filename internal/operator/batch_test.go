package operator

import (
	"testing"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func agents(count int, p protocol.Preview) (all []Target) {
	p.Cluster = []string{"a change"}
	for i := range count {
		all = append(all, Target{Name: string(rune('a' + i)), Preview: p})
	}
	return all
}

func TestABatchIsNeverAllAgents(t *testing.T) {
	restart, reboot := protocol.Preview{Disrupts: true}, protocol.Preview{Reboot: true}
	for _, tc := range []struct {
		name        string
		all         []Target
		limit, want int
	}{
		{"the only agent", agents(1, restart), 0, 1},
		{"three restart", agents(3, restart), 0, 1},
		{"four restart", agents(4, restart), 0, 2},
		{"seven reboot", agents(7, reboot), 0, 1},
		{"twenty reboot", agents(20, reboot), 0, 5},
		{"twenty lose their network", agents(20, protocol.Preview{Interrupts: true}), 0, 5},
		{"reboots do not join restarts", append(agents(2, restart), agents(18, reboot)...), 0, 2},
		{"the user's limit", agents(20, restart), 3, 3},
		{"a limit above the cluster's size", agents(4, restart), 9, 4},
	} {
		if got := largestBatch(tc.all, tc.all, tc.limit); got != tc.want {
			t.Errorf("%s: %d go at once, want %d", tc.name, got, tc.want)
		}
	}
}

func TestAgentsOfAnOlderReleaseGoOneByOne(t *testing.T) {
	a := Applying{Nodes: agents(6, protocol.Preview{})}
	a.order()
	for i := range a.Nodes {
		if got := largestBatch(a.Nodes, a.Nodes[i:], 0); got != 1 {
			t.Errorf("%d go with %s", got, a.Nodes[i].Name)
		}
	}
}

func TestABatchStaysWithinEveryBudget(t *testing.T) {
	type pods = map[string]int
	for _, tc := range []struct {
		name    string
		budgets []protocol.Budget
		want    int
	}{
		{"no budget", nil, 4},
		{"one on other nodes", []protocol.Budget{{Pods: pods{"x": 3}}}, 4},
		{"one of three may go", []protocol.Budget{{Allowed: 1, Pods: pods{"a": 1, "c": 1, "d": 1}}}, 2},
		{"two may go", []protocol.Budget{{Allowed: 2, Pods: pods{"a": 1, "c": 1, "d": 1}}}, 3},
		{"a node that must wait goes alone", []protocol.Budget{{Pods: pods{"a": 1}}}, 1},
		{"and joins no other", []protocol.Budget{{Allowed: 5, Pods: pods{"a": 1}}, {Pods: pods{"c": 1}}}, 2},
	} {
		if got := withinBudgets(agents(4, protocol.Preview{}), tc.budgets); got != tc.want {
			t.Errorf("%s: %d go at once, want %d", tc.name, got, tc.want)
		}
	}
}
