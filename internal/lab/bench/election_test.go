//go:build linux && e2e

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gofrs/flock"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// BenchmarkElection releases `auto` nodes at one moment, each in a network namespace of this computer, and times the
// choice of a first server. They have no k3s. The peer is the smallest crowd.
func BenchmarkElection(b *testing.B) {
	labtest.Root(b)
	var three time.Duration
	for _, count := range []int{3, 30, 60} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			took, connections := elect(scenario.New(b, "servers: 3"), count)
			if count == 3 {
				three = took
			}
			fmt.Printf("%d nodes: a first server after %.1f s, %.2f times that of 3; %d connections, %.1f for each\n",
				count, took.Seconds(), took.Seconds()/three.Seconds(), connections, float64(connections)/float64(count))
			b.ReportMetric(0, "ns/op")
		})
	}
}

func elect(s *scenario.Scene, count int) (took time.Duration, connections int) {
	gate := flock.New(filepath.Join(s.Lab.Dir(), "gate"))
	s.Must(gate.Lock())
	var (
		nodes []*scenario.Native
		hosts []*lab.Host
	)
	for i := range count {
		n := s.Native(fmt.Sprintf("node-%03d", i*7%count), config.RoleAuto)
		s.Must(os.Remove(n.Path(paths.K3sBinary)))
		n.Start("-gate", gate.Path(), "-pause", "2s")
		nodes, hosts = append(nodes, n), append(hosts, n.Host)
	}
	for _, n := range nodes {
		n.KnowNeighbours(hosts)
		_, err := n.Process.WaitLog("at the gate", s.Timeout)
		s.Must(err)
	}
	began := time.Now()
	s.Must(gate.Unlock())
	isMember := func(n *scenario.Native) bool {
		_, err := os.Stat(n.Path(paths.NodeDir + "/member.json"))
		return err == nil
	}
	for ; !slices.ContainsFunc(nodes, isMember); time.Sleep(50 * time.Millisecond) {
		if time.Since(began) > 2*time.Minute {
			s.T.Fatalf("%d nodes have chosen no first server", count)
		}
	}
	took = time.Since(began)
	for _, n := range nodes {
		s.Must(n.Do(func() error {
			counters, err := os.ReadFile("/proc/thread-self/net/snmp")
			connections += activeOpens(string(counters))
			return err
		}))
		n.PowerCut()
	}
	if servers := slices.DeleteFunc(nodes, func(n *scenario.Native) bool { return !isMember(n) }); len(servers) > 1 {
		s.T.Fatalf("%d nodes have each started a cluster", len(servers))
	}
	return took, connections
}

// activeOpens is the kernel's count of the TCP connections that a namespace has begun, in both versions of IP.
func activeOpens(snmp string) int {
	rows := strings.Split(snmp, "Tcp:")
	return int(number(strings.Fields(rows[2])[slices.Index(strings.Fields(rows[1]), "ActiveOpens")]))
}
