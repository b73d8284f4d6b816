//go:build linux && e2e

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// tear cuts a node's power, and leaves the files that k3s has not synced at that share of their length.
func tear(s *scenario.Scene, n *scenario.Native, share float64) {
	n.PowerCut()
	files := []string{n.Path(passwordFile)}
	for _, pattern := range []string{
		"data/current/bin/*", "agent/*.*", "agent/etc/*.json", "server/tls/*.*", "server/tls/etcd/*", "server/cred/*",
	} {
		found, _ := filepath.Glob(n.Path("/var/lib/rancher/k3s/" + pattern))
		files = append(files, found...)
	}
	if len(files) < 10 {
		s.T.Fatalf("k3s has written only %q", files)
	}
	for _, file := range files {
		info, err := os.Stat(file)
		s.Must(err)
		s.Must(os.Truncate(file, int64(share*float64(info.Size()))))
	}
}

func TestStorageTornFilesOfK3s(t *testing.T) {
	s := newScene(t, "k3s: {server: {disable-scheduler: true}}")
	server, agent := startServer(s), s.Native("agent", config.RoleAgent)
	agent.Start(fast...)
	s.AwaitJoined(agent.Addr)
	s.MustKubectl("create", "configmap", "kept")
	const ca = "/var/lib/rancher/k3s/server/tls/server-ca.crt"
	trusted := readFile(t, server.Path(ca))

	for _, share := range []float64{0, 0.4} {
		for _, n := range []*scenario.Native{server, agent} {
			tear(s, n, share)
			n.Start("-speed", "3")
		}
		awaitLog(s, agent, "k3s agent is up and running")
		awaitLog(s, server, "forgotten the node password")
		s.AwaitJoined(server.Addr)
		s.AwaitJoined(agent.Addr)
		s.MustKubectl("get", "configmap", "kept")
		if readFile(t, server.Path(ca)) != trusted {
			t.Fatal("the cluster has another CA")
		}
	}
}
