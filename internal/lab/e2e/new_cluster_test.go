//go:build linux && e2e

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestClusterThatIsLostIsReplacedOnlyByFound(t *testing.T) {
	s := newScene(t, "")
	old, agent := startServer(s), s.Native("agent", config.RoleAgent)
	agent.Start("-speed", "3")
	lost := s.AwaitJoined(agent.Addr).ClusterID
	stolen := s.Native("stolen", config.RoleAgent)
	wantRefusal(t, s, "is up or starting", "found", "server", "--yes")
	mustCLI(s, "revoke", "1", "--yes")
	// The members' boot disks are flashed anew, as a revoked one cannot enrol in the next cluster either.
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
		t.Fatalf("the lost cluster is %.12s, the new one %.12s, and the lock has %.12s",
			lost, cluster, p.Lock.ClusterID)
	}

	// The old server's own cluster works, and it follows the operator's decision all the same.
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
	for _, kept := range []string{aside[0] + "/server/db/state.db", aside[0] + "/server/token",
		aside[0] + "/member.json",
		old.Path("/var/lib/rancher/k3s/storage/volume"), old.Path("/var/lib/rancher/k3s/server/db/snapshots/last")} {
		if _, err := os.Stat(kept); err != nil {
			t.Error(err)
		}
	}
}

// A spare machine starts a second cluster out of reach. Neither is changed, and nothing moves to it unasked.
func TestClusterSplitIsReportedByBoth(t *testing.T) {
	s := newScene(t, lean)
	other := scenario.On(t, s.Lab, s.LAN, "")
	a, spare := s.Native("a", config.RoleAuto), s.Native("spare", config.RoleAuto)
	early := []*scenario.Native{s.Native("any", config.RoleAuto), s.Native("worker", config.RoleAgent)}
	stranger := other.Native("stranger", config.RoleAgent)
	me, unpinned := newLaptop(t, s), newLaptop(t, s)
	s.LAN.Partition(spare.Host)
	for _, n := range []*scenario.Native{a, spare, stranger} {
		n.Start(fast...)
	}
	awaitLog(s, a, "joined as server")
	said, err := me.command("status", "--wait", "1").CombinedOutput()
	s.Must(err)
	ours := s.AwaitJoined(a.Addr).ClusterID
	wantContains(t, "the first status", string(said), "prole.lock now names cluster "+ours[:12])
	me.run(0, "kubeconfig")
	me.wantKubectl("configmap/mine created", "create", "configmap", "mine")
	awaitLog(s, spare, "joined as server")
	s.LAN.Heal()
	awaitWarning(s, a, reason.TwoClusters)
	awaitWarning(s, spare, reason.TwoClusters)
	if m := s.AwaitJoined(spare.Addr); s.AwaitJoined(a.Addr).ClusterID != ours || !warns(m, reason.NotPinned) {
		t.Errorf("a cluster was changed, or the spare passes for ours:\n%s", m)
	}
	other.AwaitBlocked(stranger.Addr, reason.NoServer)
	stranger.PowerCut()
	wantContains(t, "kubeconfig without a lock", unpinned.run(1, "kubeconfig"),
		"two clusters answer", "prole-image pin")

	s.Say("images from before the pin wait, and a later one joins")
	later := s.Native("later", config.RoleAuto)
	for _, n := range append(early, later) {
		n.Start("-speed", "3")
	}
	for _, n := range early {
		s.AwaitBlocked(n.Addr, reason.TwoClusters)
	}
	if m := s.AwaitJoined(later.Addr); m.ClusterID != ours {
		t.Errorf("the later image has joined the spare:\n%s", m)
	}
	spare.PowerCut()
	for _, n := range early {
		if m := s.AwaitJoined(n.Addr); m.ClusterID != ours {
			t.Errorf("with one cluster left:\n%s", m)
		}
		n.PowerCut()
	}

	s.Say("only the spare answers")
	later.PowerCut()
	a.PowerCut()
	spare.Start(fast...)
	s.AwaitJoined(spare.Addr)
	s.Must(os.WriteFile(me.path("phrase"), []byte("correct horse"), 0o600))
	for _, args := range [][]string{{"kubeconfig"}, {"backup", "b.age", "--passphrase-file", "phrase"}} {
		wantContains(t, args[0], me.run(1, args...), "spare serves another")
	}
	wantContains(t, "the lock", readFile(t, me.path("prole.lock")), ours)
	me.run(0, "pin", "spare")
	me.run(0, "kubeconfig")
	me.wantKubectl("node/spare", "get", "nodes", "-o", "name")

	s.Say("a server that is only blocked is not given up, and blank machines start again in one step")
	spare.PowerCut()
	a.Put("/etc/rancher/k3s/prole-token", "")
	a.Start(fast...)
	fresh := s.Native("fresh", config.RoleAuto)
	fresh.Start(fast...)
	s.AwaitBlocked(a.Addr, reason.TokenDrift)
	s.AwaitBlocked(fresh.Addr, reason.ServerStarting)
	wantRefusal(t, s, "the disk of a may hold its datastore", "found", "fresh", "--yes")
	a.PowerCut()
	wantContains(t, "the next step", s.AwaitBlocked(fresh.Addr, reason.NoServer).Reason.Next, "prole-image found NODE")
	mustCLI(s, "found", "fresh", "--yes")
	if m := s.AwaitJoined(fresh.Addr); m.ClusterID == ours || len(m.Warnings) > 0 {
		t.Errorf("after found:\n%s", m)
	}
}
