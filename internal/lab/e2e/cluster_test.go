//go:build linux && e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// One image makes three servers and an agent. The cluster outlives its first server, and takes it back.
func TestClusterOfThreeServers(t *testing.T) {
	s := newScene(t, "servers: 3")
	a := s.Native("a", config.RoleAuto)
	b := s.Native("b", config.RoleAuto)
	c := s.Native("c", config.RoleAuto)
	d := s.Native("d", config.RoleAuto)
	a.Start()
	s.AwaitBlocked(a.Addr, reason.TooFewServers)
	c.Start()
	b.Start()
	cluster := s.AwaitJoined(a.Addr).ClusterID
	wantMember := func(n *scenario.Native, role config.Role) {
		t.Helper()
		if m := s.AwaitJoined(n.Addr); m.Role != role || m.ClusterID != cluster {
			t.Fatalf("want a %s of %.12s:\n%s", role, cluster, m)
		}
	}
	awaitVoters := func() {
		t.Helper()
		s.AwaitKubectl("etcd has three voters", "True True True", "get", "nodes",
			"-o", `jsonpath={.items[*].status.conditions[?(@.type=="EtcdIsVoter")].status}`)
	}
	wantMember(b, config.RoleServer)
	wantMember(c, config.RoleServer)
	s.UseNative(b)
	awaitVoters()
	wantContains(t, "the first server's log", a.Process.Log(), "initialised a cluster")

	a.PowerCut()
	d.Start()
	wantMember(d, config.RoleAgent)

	a.Wipe()
	a.Start()
	s.AwaitBlocked(a.Addr, reason.NameTaken)
	mustCLI(s, "approve", "a", "--yes")
	wantMember(a, config.RoleServer)
	awaitVoters()

	// With a clock this fast, a restart would be due within seconds.
	c.PowerCut()
	c.Start("-speed", "60")
	wantMember(c, config.RoleServer)
	a.PowerCut()
	b.PowerCut()
	s.AwaitBlocked(c.Addr, reason.NoQuorum)
	passes := c.Passes()
	s.Await("the last server has held still", func() error {
		if made := c.Passes() - passes; made < 3 {
			return fmt.Errorf("it has made %d passes", made)
		}
		return nil
	})
	_, since, _ := strings.Cut(c.Process.Log(), "joined as server")
	if strings.Contains(since, "starting k3s.service") {
		t.Errorf("a server was restarted into a lost quorum:\n%s", since)
	}
	b.Start()
	wantMember(c, config.RoleServer)
}

func TestClusterApprovalAndPeers(t *testing.T) {
	s := newScene(t, "join: approve")
	server := startServer(s)
	s.Configure(fmt.Sprintf("join: approve\npeers: [%s]", server.Addr))
	s.LAN.DropMulticast()
	agent := s.Native("agent", config.RoleAgent)
	agent.Start(fast...)
	awaitLog(s, agent, "blocked at enrol .needs-approval")
	isAgent := func(m protocol.Status) bool { return m.Name == "agent" }
	if machines, err := s.Machines(); err != nil || slices.ContainsFunc(machines, isAgent) {
		t.Errorf("multicast still reaches the agent, so peers was not needed (%v)", err)
	}
	if _, err := s.CLI("approve", "agent"); err == nil || !strings.Contains(err.Error(), "with the key") {
		t.Errorf("approve with nobody to ask: %v", err)
	}
	_, err := s.CLI("approve", "agent", "--yes")
	s.Must(err)
	s.AwaitReady("agent")
}

func TestClusterJoinsThroughLoss(t *testing.T) {
	s := newScene(t, "")
	startServer(s)
	s.LAN.Lose(30)
	s.Native("agent", config.RoleAgent).Start()
	s.AwaitReady("agent")
}
