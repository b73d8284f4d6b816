//go:build linux && e2e

package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// wantGone checks the three objects that are a node's.
func wantGone(t *testing.T, s *scenario.Scene, name string) {
	t.Helper()
	for _, object := range [][]string{
		{"node", name}, {"-n", "kube-node-lease", "lease", name},
		{"-n", "kube-system", "secret", name + ".node-password.k3s"},
	} {
		left := s.MustKubectl(append([]string{"get", "--ignore-not-found", "-o", "name"}, object...)...)
		if left != "" {
			t.Errorf("%s is still there", left)
		}
	}
}

func TestLifecycleRemovesServers(t *testing.T) {
	s := newScene(t, leanServers)
	a, b, c := startServers(s)
	apply(s, `{apiVersion: apps/v1, kind: Deployment, metadata: {name: dns, namespace: kube-system},
  spec: {selector: {matchLabels: {app: dns}},
  template: {metadata: {labels: {app: dns}}, spec: {containers: [{name: main, image: none}]}}}}`)
	bystander := []string{
		"-n", "kube-system", "get", "deployment", "dns", "-o", "jsonpath={.metadata.uid} {.metadata.generation}",
	}
	before := s.MustKubectl(bystander...)

	s.Say("one of three is dead")
	c.PowerCut()
	wantRefusal(t, s, "would lose its quorum, as c is down", "remove", "b", "--yes", "--force")
	wantRefusal(t, s, "no node named", "remove", "nobody", "--yes")
	wantRefusal(t, s, "nothing was changed", "remove", "c")
	if err := b.Reset(); err == nil || !strings.Contains(err.Error(), "would lose its quorum") {
		t.Fatalf("a reset that would break the quorum: %v", err)
	}
	for range 2 {
		mustCLI(s, "remove", "c", "--yes")
	}
	a.AwaitEtcd("a", "b")
	wantGone(t, s, "c")
	awaitWarning(s, a, reason.SlotsEmpty)

	s.Say("it comes back, with the server token, and a new machine comes too")
	d := s.Native("d", config.RoleAuto)
	c.Start("-speed", "3")
	d.Start("-speed", "3")
	s.AwaitBlocked(c.Addr, reason.Removed)
	s.AwaitBlocked(d.Addr, reason.NeedsApproval)
	if _, err := os.Stat(d.Path("/etc/rancher/k3s/prole-token")); err == nil {
		t.Error("the new machine has a token before its approval")
	}
	a.AwaitEtcd("a", "b")
	mustCLI(s, "approve", "d", "--yes")
	s.AwaitJoined(d.Addr)
	a.AwaitEtcd("a", "b", "d")

	s.Say("a server whose Node is deleted by hand still has its server slot")
	s.MustKubectl("delete", "node", "d")
	awaitLog(s, d, `joining etcd again[\s\S]*joined as server`)
	a.AwaitEtcd("a", "b", "d")

	s.Say("the first server is removed alive, and then one of the last two")
	s.UseNative(b)
	a.Put("/var/lib/rancher/k3s/server/db/snapshots/etcd-snapshot-a-1", "old")
	mustCLI(s, "remove", "a", "--yes")
	s.AwaitBlocked(a.Addr, reason.Removed)
	b.AwaitEtcd("b", "d")
	mustCLI(s, "remove", "d", "--yes")
	b.AwaitEtcd("b")
	wantGone(t, s, "d")
	wantRefusal(t, s, "is the last server", "remove", "b", "--yes", "--force")
	if err := b.Reset(); err == nil || !strings.Contains(err.Error(), "may be the last one") {
		t.Fatalf("a reset of the last server: %v", err)
	}

	s.Say("the first server is approved again, and later resets itself")
	mustCLI(s, "approve", "a", "--yes")
	s.AwaitJoined(a.Addr)
	saved, _ := filepath.Glob(a.Path("/var/lib/rancher/k3s/prole-set-aside/*/server/db/snapshots/etcd-snapshot-a-1"))
	if len(saved) != 1 {
		t.Error("an old snapshot is left for the new server to prune")
	}
	mustCLI(s, "approve", "c", "--yes")
	s.AwaitJoined(c.Addr)
	b.AwaitEtcd("a", "b", "c")
	a.PowerCut()
	s.Must(os.RemoveAll(a.Path("/run/prole")))
	s.Must(a.Reset())
	b.AwaitEtcd("b", "c")
	wantGone(t, s, "a")
	if now := s.MustKubectl(bystander...); now != before {
		t.Errorf("a workload of kube-system was %s, and is %s", before, now)
	}
}

func TestLifecycleRemovesAnAgent(t *testing.T) {
	s := newScene(t, "drain: {timeout: 3s}")
	startServer(s)
	agent := s.Native("agent", config.RoleAgent)
	agent.Start("-speed", "3")
	s.AwaitJoined(agent.Addr)
	wantRefusal(t, s, "is the last server", "remove", "server", "--yes")

	startGuardedPods(s)
	s.MustKubectl("patch", "node", "agent", "--type=merge", "-p", `{"metadata": {"finalizers": ["example.com/keep"]}}`)
	wantRefusal(t, s, "end with it: default/loose", "remove", "agent")
	wantRefusal(t, s, "is still a member", "remove", "agent", "--yes")
	s.AwaitJoined(agent.Addr)

	s.MustKubectl("delete", "replicaset", "guarded")
	s.MustKubectl("delete", "pdb", "guarded")
	wantRefusal(t, s, "held by the finalizer example.com/keep", "remove", "agent", "--yes")
	mustCLI(s, "remove", "agent", "--yes", "--force")
	wantGone(t, s, "agent")
	if left := bootstrapTokens(s); left != "" {
		t.Errorf("its token is left: %s", left)
	}

	agent.PowerCut()
	agent.Start("-speed", "3")
	s.AwaitBlocked(agent.Addr, reason.Removed)
	mustCLI(s, "approve", "agent", "--yes")
	s.AwaitReady("agent")

	s.Say("removed while it is off, it leaves the cluster when it returns")
	agent.PowerCut()
	mustCLI(s, "remove", "agent", "--yes")
	agent.Start("-speed", "3")
	awaitLog(s, agent, `leaving the cluster[\s\S]*blocked at enrol .removed`)
	wantGone(t, s, "agent")

	s.Say("so it does when its name has gone to another machine meanwhile")
	mustCLI(s, "approve", "agent", "--yes")
	s.AwaitJoined(agent.Addr)
	agent.PowerCut()
	mustCLI(s, "remove", "agent", "--yes")
	s.Configure("nodes: [{match: heir, name: agent}]")
	heir := s.Native("heir", config.RoleAgent)
	heir.Start("-speed", "3")
	s.AwaitBlocked(heir.Addr, reason.Removed)
	mustCLI(s, "approve", "agent", "--yes")
	s.AwaitJoined(heir.Addr)
	agent.Start("-speed", "3")
	awaitLog(s, agent, `leaving the cluster[\s\S]*blocked at enrol .name-taken`)
	s.AwaitReady("agent")
}
