//go:build linux

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// A pod that a controller owns, and that a budget protects; and one with no controller.
const guardedPods = `
{apiVersion: v1, kind: ServiceAccount, metadata: {name: lab}}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: guarded}
spec:
  selector: {matchLabels: {app: guarded}}
  template:
    metadata: {labels: {app: guarded}}
    spec: {nodeName: agent, serviceAccountName: lab, terminationGracePeriodSeconds: 0,
      containers: [{name: main, image: none}]}
---
{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: guarded},
  spec: {minAvailable: 1, selector: {matchLabels: {app: guarded}}}}
---
{apiVersion: v1, kind: Pod, metadata: {name: loose},
  spec: {nodeName: agent, serviceAccountName: lab, containers: [{name: main, image: none}]}}
`

func apply(s *scenario.Scene, objects string) {
	s.T.Helper()
	file := filepath.Join(s.Lab.Dir(), "objects.yaml")
	s.Must(os.WriteFile(file, []byte(objects), 0o644))
	s.MustKubectl("apply", "-f", file)
}

// startGuardedPods returns the name of the protected one.
func startGuardedPods(s *scenario.Scene) string {
	s.T.Helper()
	apply(s, guardedPods)
	guarded := []string{"get", "pods", "-l", "app=guarded", "-o"}
	s.AwaitKubectl("the pod exists", "agent", append(guarded, "jsonpath={.items[*].spec.nodeName}")...)
	// There is no kubelet to say so, and a budget does not protect a pod that is pending.
	pod := s.MustKubectl(append(guarded, "name")...)
	s.MustKubectl("patch", pod, "--subresource=status", "--type=merge",
		"-p", `{"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}`)
	return pod
}

func TestJoinDrainKeepsItsDeadlineAndOthersCordons(t *testing.T) {
	s := newScene(t, "drain: {timeout: 3s}")
	startServer(s)
	agent := s.Native("agent", config.RoleAgent)
	agent.Start()
	s.AwaitJoined(agent.Addr)
	cordoned := func() bool {
		return s.MustKubectl("get", "node", "agent", "-o", "jsonpath={.spec.unschedulable}") == "true"
	}
	reboot := func() {
		agent.PowerCut()
		agent.Start()
		s.AwaitJoined(agent.Addr)
	}

	pod := startGuardedPods(s)
	if agent.Drain() == nil || !cordoned() {
		t.Error("the drain did not cordon the node, or did not miss its deadline")
	}
	if left := s.MustKubectl("get", "pods", "-o", "name"); left != pod+"\npod/loose" {
		t.Errorf("the drain left:\n%s", left)
	}
	reboot()
	s.AwaitReady("agent")

	s.MustKubectl("delete", "replicaset", "guarded")
	s.MustKubectl("delete", "pdb", "guarded")
	s.MustKubectl("cordon", "agent")
	s.Must(agent.Drain())
	reboot()
	if !cordoned() {
		t.Error("the node lifted an administrator's cordon")
	}
}
