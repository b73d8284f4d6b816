//go:build linux && e2e

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/prole-image/prole-image/internal/config"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/protocol"
	"github.com/prole-image/prole-image/internal/reason"
)

func TestClusterThatIsLostIsReplacedOnlyByFound(t *testing.T) {
	s := newScene(t, "")
	old, agent := startServer(s), s.Native("agent", config.RoleAgent)
	agent.Start("-speed", "3")
	lost := s.AwaitJoined(agent.Addr).ClusterID
	stolen := s.Native("stolen", config.RoleAgent)
	wantRefusal(t, s, "is up or starting", "found", "server", "--yes")
	mustCLI(s, "revoke", "1", "--yes")
	// The members' cards are flashed anew, as a revoked one cannot enrol in the next cluster either.
	credential := string(imageCredential(s, config.RoleAgent).PEM())
	agent.PowerCut()
	old.PowerCut()
	agent.Put("/etc/prole/image.pem", credential)
	old.Put("/etc/prole/image.pem", credential)
	old.Put("/var/lib/rancher/k3s/storage/volume", "kept")
	old.Put("/var/lib/rancher/k3s/server/db/snapshots/last", "kept")
	token := readFile(t, old.Path("/etc/rancher/k3s/prole-token"))
	agent.Start("-speed", "3")

	fresh := s.Native("fresh", config.RoleInit)
	fresh.Start(fast...)
	s.AwaitBlocked(fresh.Addr, reason.NoServer)
	wantRefusal(t, s, "can only be an agent", "found", "agent", "--yes")
	wantRefusal(t, s, "is given up for good", "found", "fresh")
	mustCLI(s, "found", "fresh", "--yes")
	cluster := s.AwaitJoined(fresh.Addr).ClusterID
	p, err := project.Open(s.Config)
	s.Must(err)
	if cluster == lost || p.Lock.ClusterID != cluster {
		t.Fatalf("the lost cluster is %.12s, the new one %.12s, and the lock has %.12s", lost, cluster, p.Lock.ClusterID)
	}

	// The old server's own cluster works, and it follows the operator's word all the same.
	old.Start(fast...)
	stolen.Start(fast...)
	for _, n := range []*scenario.Native{agent, old} {
		s.AwaitStatus(n.Addr, "is an agent of the new cluster", func(m protocol.Status) bool {
			return m.State == protocol.StateJoined && m.ClusterID == cluster && m.Role == config.RoleAgent
		})
	}
	s.AwaitBlocked(stolen.Addr, reason.Revoked)
	aside, _ := filepath.Glob(old.Path("/var/lib/rancher/k3s/prole-set-aside/*"))
	if len(aside) != 1 || readFile(t, aside[0]+"/prole-token") != token {
		t.Fatalf("the old token is not set aside, in %q", aside)
	}
	for _, kept := range []string{aside[0] + "/server/db/state.db", aside[0] + "/server/token", aside[0] + "/member.json",
		old.Path("/var/lib/rancher/k3s/storage/volume"), old.Path("/var/lib/rancher/k3s/server/db/snapshots/last")} {
		if _, err := os.Stat(kept); err != nil {
			t.Error(err)
		}
	}
}

// Two clusters of one key say so and change nothing. One of another key is not even seen.
func TestClusterSplitIsReportedByBoth(t *testing.T) {
	s := newScene(t, "")
	other := scenario.On(t, s.Lab, s.LAN, "")
	a, b, stranger := s.Native("a", config.RoleInit), s.Native("b", config.RoleInit), other.Native("stranger", config.RoleInit)
	s.LAN.Partition(b.Host)
	for _, n := range []*scenario.Native{a, b, stranger} {
		n.Start(fast...)
	}
	first := s.AwaitJoined(a.Addr).ClusterID
	awaitLog(s, b, "joined as server")
	s.LAN.Heal()
	awaitWarning(s, a, reason.TwoClusters)
	awaitWarning(s, b, reason.TwoClusters)
	if s.AwaitJoined(a.Addr).ClusterID != first || s.AwaitJoined(b.Addr).ClusterID == first {
		t.Error("a cluster was changed")
	}
	wantRefusal(t, s, "two clusters answer", "approve", "x", "--yes")
	if m := other.AwaitJoined(stranger.Addr); len(m.Warnings) > 0 {
		t.Errorf("the other key's cluster is disturbed:\n%s", m)
	}
}
