//go:build linux && e2e

package e2e

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// Four machines of one image start at seeded times. Every second LAN loses packets,
// every third has a machine crash and return, and every fifth begins cut in two.
func TestClusterInTwentyOrders(t *testing.T) {
	t.Parallel()
	for seed := range uint64(20) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) { playOrder(newScene(t, leanServers), seed) })
	}
}

func playOrder(s *scenario.Scene, seed uint64) {
	random := rand.New(rand.NewPCG(seed, 0))
	within := func(seconds int) time.Duration { return time.Duration(random.IntN(seconds*10)) * time.Second / 10 }
	type event struct {
		at   time.Duration
		what string
		do   func()
	}
	var events []event
	var nodes []*scenario.Native
	for _, name := range []string{"a", "b", "c", "d"} {
		n := s.Native(name, config.RoleAuto)
		nodes = append(nodes, n)
		events = append(events, event{within(25), name + " starts", func() { n.Start("-pause", "2s") }})
	}
	lose := func() { s.LAN.Lose(int(seed%2) * 10) }
	lose()
	if seed%3 == 0 {
		i := random.IntN(len(nodes))
		n, at := nodes[i], events[i].at+10*time.Second+within(45)
		events = append(events, event{at, n.Name + " crashes", n.PowerCut},
			event{at + time.Second + within(15), n.Name + " returns", events[i].do})
	}
	cut := seed%5 == 4
	if cut {
		side := random.Perm(len(nodes))
		s.LAN.Partition(nodes[side[0]].Host, nodes[side[1]].Host)
		events = append(events, event{20*time.Second + within(40), "the LAN heals", func() { s.LAN.Heal(); lose() }})
	}
	slices.SortStableFunc(events, func(a, b event) int { return cmp.Compare(a.at, b.at) })
	start := time.Now()
	for _, e := range events {
		time.Sleep(time.Until(start.Add(e.at)))
		e.do()
		s.Say("%s", e.what)
	}

	var servers map[string][]string
	s.Await("the machines have settled", func() error {
		machines, err := s.Machines()
		if err != nil || len(machines) != len(nodes) {
			return cmp.Or(err, fmt.Errorf("%d answer", len(machines)))
		}
		servers, err = settled(machines)
		if len(servers) > 1 && !cut {
			s.T.Fatalf("a connected LAN has two clusters: %v", servers)
		}
		return err
	})
	s.LAN.Heal()
	for _, names := range servers {
		nodes[slices.IndexFunc(nodes, func(n *scenario.Native) bool { return n.Name == names[0] })].AwaitEtcd(names...)
	}
	s.Say("it ends with %d cluster(s)", len(servers))
}

// settled returns the servers of each cluster. It fails unless all machines
// have joined one cluster of three servers, or each of two clusters reports the other.
func settled(machines []protocol.Status) (servers map[string][]string, err error) {
	servers = map[string][]string{}
	warned := map[string]bool{}
	for _, m := range machines {
		if m.Reason != nil && m.Reason.Code == reason.TwoClusters {
			continue // it had not chosen when the LAN healed
		}
		if m.State != protocol.StateJoined {
			err = errors.Join(err, errors.New(m.String()))
		} else if m.Role == config.RoleServer {
			servers[m.ClusterID] = append(servers[m.ClusterID], m.Name)
			warned[m.ClusterID] = warned[m.ClusterID] || warns(m, reason.TwoClusters)
		}
	}
	for id, names := range servers {
		if len(servers) == 1 && len(names) != 3 || len(servers) > 1 && !warned[id] {
			err = errors.Join(err, fmt.Errorf("the servers are %v, and cluster %.12s reports no split", servers, id))
		}
	}
	return servers, err
}
