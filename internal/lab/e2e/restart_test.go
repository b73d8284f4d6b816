//go:build linux && e2e

package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestStorageK3sThatExitsOrHangs(t *testing.T) {
	const dropIn = "/etc/rancher/k3s/config.yaml.d/mine.yaml"
	s := newScene(t, leanServers)
	server := s.Native("server", config.RoleInit)
	server.Put(dropIn, "etcd-s3-secret-key: hush-hush\nflannel-backend: hush-hush\n")
	server.Start(fast...)
	s.AwaitBlocked(server.Addr, reason.K3sFailed)
	out, _ := s.CLI("status")
	wantContains(t, "status", out, "invalid flannel-backend [redacted]")
	if strings.Contains(out, "hush") {
		t.Errorf("status shows a secret: %s", out)
	}
	s.Must(os.Remove(server.Path(dropIn)))
	s.AwaitJoined(server.Addr)

	s.Say("the only member of etcd hangs before the node has heard from it")
	server.PowerCut()
	server.Put(dropIn, "kube-apiserver-arg: [etcd-servers=https://127.0.0.1:1]\n")
	server.Start("-speed", "40")
	awaitLog(s, server, "Waiting for API server")
	server.SignalK3s(syscall.SIGSTOP)
	s.Must(os.Remove(server.Path(dropIn)))
	awaitLog(s, server, `k3s does not answer[\s\S]*joined as server`)
}

// A new Node may get another range for its pods, in which the old sandboxes would have no gateway.
func TestStorageNodeThatRegistersAgainKeepsNoPod(t *testing.T) {
	s := newScene(t, "k3s: {server: {disable-scheduler: true}}")
	server, agent := startServer(s), s.Native("agent", config.RoleAgent)
	agent.Start(fast...)
	s.AwaitJoined(agent.Addr)
	for _, n := range []*scenario.Native{agent, server} {
		// The process lists itself as a pod's, until it has ended.
		procs := n.Path("/sys/fs/cgroup/kubepods.slice/pod/cgroup.procs")
		s.Must(os.MkdirAll(filepath.Dir(procs), 0o755))
		pod := s.Lab.Start(n.Name+"-pod",
			n.Command("sh", "-c", `sleep 600 & echo $! >"$0"; echo listed; wait; rm "$0"`, procs))
		_, err := pod.WaitLog("listed", s.Timeout)
		s.Must(err)
		s.MustKubectl("delete", "node", n.Name)
		s.Must(pod.Wait(s.Timeout))
		s.AwaitReady(n.Name)
	}
}

func TestClusterServerThatStartsWithoutAQuorumIsLeftRunning(t *testing.T) {
	s := newScene(t, leanServers)
	a, b, c := startServers(s)
	for _, n := range []*scenario.Native{a, b, c} {
		n.PowerCut()
	}
	a.Start("-speed", "20")
	s.AwaitBlocked(a.Addr, reason.NoQuorum)
	if log := a.Process.Log(); strings.Count(log, "starting k3s.service") != 1 {
		t.Errorf("it was restarted:\n%s", log)
	}
}
