//go:build linux && e2e

package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"filippo.io/age"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
)

const cordonedNodes = `jsonpath={.items[?(@.spec.unschedulable==true)].metadata.name}`

// awaitPowerOff returns when each of the nodes went off, as text that sorts by time.
func awaitPowerOff(s *scenario.Scene, nodes ...*scenario.Native) (times []string) {
	s.T.Helper()
	for _, n := range nodes {
		s.Must(n.Process.Wait(s.Timeout))
		times = append(times, regexp.MustCompile(`powering off at \d+`).FindString(n.Process.Log()))
	}
	return times
}

// saveSnapshot fetches the one that a server has kept, and returns its file and that of its key.
func saveSnapshot(s *scenario.Scene, server *scenario.Native) (file, key string) {
	s.T.Helper()
	identity, err := age.GenerateX25519Identity()
	s.Must(err)
	file, key = filepath.Join(s.Lab.Dir(), "shutdown.age"), filepath.Join(s.Lab.Dir(), "key.txt")
	s.Must(os.WriteFile(key, []byte(identity.String()+"\n"), 0o600))
	mustCLI(s, "backup", file, "--from-shutdown", server.Name, "--recipient", identity.Recipient().String())
	return file, key
}

// wantOlderReleaseSpared is for a cluster that has a node of the first release.
func wantOlderReleaseSpared(t *testing.T, s *scenario.Scene, name string) {
	t.Helper()
	wantRefusal(t, s, "run `prole-image apply` first", "shutdown", name, "--yes")
	wantRefusal(t, s, "run `prole-image apply` first", "shutdown", "--all", "--yes")
	file := filepath.Join(s.Lab.Dir(), "report.tar.gz")
	mustCLI(s, "support", file)
	text, err := s.Laptop.Output("tar", "-xzOf", file)
	s.Must(err)
	wantContains(t, "the support archive", text, "the logs of "+name+", whose release cannot")
}

func TestUpkeepShutsDownThreeServers(t *testing.T) {
	s := newScene(t, leanServers)
	a, b, c := startServers(s)
	agent := s.Native("agent", config.RoleAgent)
	agent.Start()
	s.AwaitJoined(agent.Addr)
	s.MustKubectl("cordon", "c")

	wantRefusal(t, s, "no terminal to ask on", "shutdown", "--all")
	mustCLI(s, "shutdown", "--all", "--yes")
	off := awaitPowerOff(s, agent, a, b, c)
	if off[0] == "" || off[0] != slices.Min(off) {
		t.Errorf("the agent did not go first: %q", off)
	}
	for _, n := range []*scenario.Native{a, b, agent} {
		wantInOrder(t, n.Name+"'s log", n.Process.Log(), "the cluster shuts down", "cordoned", "powering off")
	}

	s.Say("all return but the server that led")
	agent.Start()
	c.Start()
	b.Start()
	s.AwaitJoined(b.Addr)
	s.UseNative(b)
	s.AwaitKubectl("only the administrator's cordon is left on those", "a c", "get", "nodes", "-o", cordonedNodes)
	s.AwaitKubectl("the lock has ended", "{}", "-n", "kube-system", "get", "configmap", "prole-stop-lock", "-o",
		"jsonpath={.data.v1}")
	wantRefusal(t, s, "would lose its quorum, as a is down", "shutdown", "c", "--yes")
	mustCLI(s, "shutdown", "agent", "--yes")
	awaitPowerOff(s, agent)
	wantInOrder(t, "the agent's log", agent.Process.Log(), "drained", "powering off")
	saveSnapshot(s, b)
}

func TestUpkeepShutsDownForAUPS(t *testing.T) {
	s := newScene(t, "k3s: {server: {disable-scheduler: true, disable-controller-manager: true}}")
	server := startServer(s)
	s.MustKubectl("create", "configmap", "before")
	wantRefusal(t, s, "has no snapshot from a shutdown", "backup", "-", "--from-shutdown", server.Name,
		"--recipient", "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p")

	said, err := server.Firstboot("shutdown")
	s.Must(err)
	wantInOrder(t, "the command's output", said, "Cordoning server", "Taking a snapshot", "Powering off server")
	awaitPowerOff(s, server)
	server.Start(fast...)
	s.AwaitJoined(server.Addr)
	s.AwaitKubectl("the cordon is lifted", "[]", "get", "node", server.Name, "-o", "jsonpath=[{.spec.unschedulable}]")

	s.MustKubectl("delete", "configmap", "before")
	file, key := saveSnapshot(s, server)
	mustCLI(s, "restore", file, server.Name, "--identity", key, "--yes")
	s.UseNative(server)
	s.AwaitKubectl("the ConfigMap is back", "configmap/before", "get", "configmap", "before", "-o", "name")
}
