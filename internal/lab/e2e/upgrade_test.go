//go:build linux && e2e

package e2e

import (
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// The versions that the stand-in gives in these scenarios.
const (
	olderK3s = "v1.34.3+k3s1"
	newerK3s = "v1.35.1+k3s1"
)

func awaitVersion(s *scenario.Scene, n *scenario.Native, version string) {
	s.T.Helper()
	s.AwaitStatus(n.Addr, "runs "+version, func(m protocol.Status) bool {
		return m.State == protocol.StateJoined && m.K3sVersion == version
	})
	s.AwaitKubectl("its Node says so", version, "get", "node", n.Name,
		"-o", "jsonpath={.status.nodeInfo.kubeletVersion}")
}

// The controller cannot run here. The test does to each node what its job does.
func TestLifecycleUpgrades(t *testing.T) {
	crd := labtest.Shared(t, "testdata/crds/upgrade.cattle.io_plans.yaml")
	s := newScene(t, "")
	start := func(name string, role config.Role, version string) *scenario.Native {
		n := s.Native(name, role)
		n.Carry(version)
		n.Start("-speed", "3")
		return n
	}
	server := start("server", config.RoleInit, olderK3s)
	s.UseNative(server)
	awaitVersion(s, server, olderK3s)
	s.Say("an image that is newer than the servers")
	agent := start("agent", config.RoleAgent, newerK3s)
	awaitVersion(s, agent, olderK3s)

	wantRefusal(t, s, "cannot be downgraded", "upgrade", "v1.34.2+k3s1", "--yes")
	wantRefusal(t, s, "upgrade to a v1.35 release first", "upgrade", "v1.36.0+k3s1", "--yes")
	wantRefusal(t, s, "will be installed", "upgrade", newerK3s)
	if got := s.MustKubectl("get", "deployments", "-A", "-o", "name"); got != "" {
		t.Errorf("with nothing agreed to, there is %s", got)
	}
	wantRefusal(t, s, "has not defined Plans", "upgrade", newerK3s, "--yes", "--timeout", "3s")
	s.AwaitKubectl("the controller's pod is admitted", "rancher/system-upgrade-controller:v0.18.0",
		"-n", "system-upgrade", "get", "pods", "-o", "jsonpath={.items[*].spec.containers[*].image}")
	s.MustKubectl("apply", "--server-side", "-f", crd)
	s.MustKubectl("wait", "--for=condition=Established", "crd/plans.upgrade.cattle.io")
	wantRefusal(t, s, "no node has moved for 10s; still to go: agent, server", "upgrade", newerK3s,
		"--yes", "--timeout", "10s")
	plans := s.MustKubectl("-n", "system-upgrade", "get", "plans", "-o",
		`jsonpath={range .items[*]}{.metadata.name} {.spec.version} `+
			`{.spec.nodeSelector.matchExpressions[0].operator} {.spec.prepare.args[1]};{end}`)
	want := "prole-agents " + newerK3s + " DoesNotExist prole-servers;prole-servers " + newerK3s + " Exists ;"
	if plans != want {
		t.Errorf("the Plans are %q, want %q", plans, want)
	}

	cli := s.Lab.Start("upgrade",
		s.Laptop.Command(s.Binary("./cmd/prole-image", "amd64"), "upgrade", newerK3s, "--yes", "--config", s.Config))
	_, err := cli.WaitLog("Upgrading the servers", s.Timeout)
	s.Must(err)
	for _, n := range []*scenario.Native{server, agent} {
		n.Carry(newerK3s)
		n.SignalK3s(syscall.SIGTERM)
		awaitVersion(s, n, newerK3s)
		_, err = cli.WaitLog(n.Name+" runs", s.Timeout)
		s.Must(err)
	}
	s.Must(cli.Wait(s.Timeout))
	wantInOrder(t, "the progress", cli.Log(), "server runs "+newerK3s+" (1 of 2)", "agent runs", "Every node runs")
	pinned := readFile(t, filepath.Join(filepath.Dir(s.Config), "prole.lock"))
	wantContains(t, "the lock", pinned, "version: "+newerK3s)

	s.Say("images that are older than the servers, and one that can get nothing")
	awaitVersion(s, start("late", config.RoleAgent, olderK3s), newerK3s)
	arm := s.Native("arm", config.RoleAgent)
	arm.Carry("v1.36.0+k3s1")
	arm.Put("/etc/prole/node.yaml", strings.Replace(readFile(t, arm.Path("/etc/prole/node.yaml")), "amd64", "arm64", 1))
	arm.Start("-speed", "3")
	s.AwaitBlocked(arm.Addr, reason.K3sVersion)
	if strings.Contains(arm.Process.Log(), "starting k3s") {
		t.Error("a k3s that is newer than the servers' was started")
	}

	apply(s, `{apiVersion: upgrade.cattle.io/v1, kind: Plan, metadata: {name: mine, namespace: system-upgrade}, `+
		`spec: {upgrade: {image: rancher/k3s-upgrade}}}`)
	wantRefusal(t, s, "the Plan system-upgrade/mine upgrades k3s already", "upgrade", "v1.35.2+k3s1", "--yes")
}
