//go:build linux

package e2e

import (
	"encoding/base64"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// An agent that is powered on first waits, and a later auto machine joins rather than starts a cluster.
func TestJoinInAnyOrder(t *testing.T) {
	s := newScene(t, `
nodes:
  - {match: agent, name: agent, labels: {disk: ssd, node-role.kubernetes.io/storage: "true"},
     taints: ["slow=yes:NoSchedule"]}`)
	agent := s.Native("agent", config.RoleAgent)
	first := s.Native("first", config.RoleAuto)
	second := s.Native("second", config.RoleAuto)
	agent.Start(fast...)
	s.AwaitBlocked(agent.Addr, reason.NoServer)
	first.Start(fast...)
	if role := s.AwaitJoined(first.Addr).Role; role != config.RoleServer {
		t.Fatalf("the first auto machine became %s", role)
	}
	second.Start()
	if role := s.AwaitJoined(second.Addr).Role; role != config.RoleAgent {
		t.Errorf("the second auto machine became %s", role)
	}
	s.AwaitJoined(agent.Addr)
	s.UseNative(first)
	s.AwaitKubectl("the agent has its labels and its taint", "ssd true true slow", "get", "node", "agent", "-o",
		`jsonpath={.metadata.labels.disk} {.metadata.labels.node-role\.kubernetes\.io/storage} `+
			`{.metadata.labels.node-role\.kubernetes\.io/worker} {.spec.taints[?(@.value=="yes")].key}`)

	// The agent holds a bootstrap token that ends soon, and neither of the server's.
	token := strings.TrimSpace(readFile(t, agent.Path("/etc/rancher/k3s/prole-token")))
	_, bootstrap, _ := strings.Cut(token, "::")
	id, _, _ := strings.Cut(bootstrap, ".")
	text, _ := base64.StdEncoding.DecodeString(s.MustKubectl("-n", "kube-system", "get", "secret",
		"bootstrap-token-"+id, "-o", "jsonpath={.data.expiration}"))
	expires, err := time.Parse(time.RFC3339, string(text))
	if err != nil || time.Until(expires) > time.Hour || !strings.HasPrefix(token, "K10") {
		t.Errorf("the agent's token expires at %q (%v)", text, err)
	}
	for _, secret := range []string{
		bootstrap, readFile(t, first.Path("/etc/rancher/k3s/prole-token")),
		readFile(t, first.Path("/etc/rancher/k3s/prole-agent-token")),
	} {
		if logs := first.Process.Log() + agent.Process.Log(); strings.Contains(logs, strings.TrimSpace(secret)) {
			t.Error("a token is in a log")
		}
	}

	// After a power cut of both, they are the same cluster and the same Nodes.
	uids, cluster := nodeUID(s, "first")+nodeUID(s, "agent"), s.AwaitJoined(first.Addr).ClusterID
	first.PowerCut()
	agent.PowerCut()
	agent.Start()
	first.Start()
	if s.AwaitJoined(first.Addr).ClusterID != cluster || s.AwaitJoined(agent.Addr).ClusterID != cluster ||
		nodeUID(s, "first")+nodeUID(s, "agent") != uids {
		t.Error("the reboot changed the cluster or a Node")
	}
	if again := strings.TrimSpace(readFile(t, agent.Path("/etc/rancher/k3s/prole-token"))); again != token {
		t.Error("the agent enrolled again after a reboot")
	}
}
