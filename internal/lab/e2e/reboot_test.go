//go:build linux && e2e

package e2e

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// watchServers asks each server's API for /readyz, again and again, until the returned
// function is called. That gives the sets of servers that were down together, in order.
func watchServers(t *testing.T, s *scenario.Scene, servers ...*scenario.Native) func() []string {
	watcher := s.LAN.Host("watcher")
	cert, err := tls.LoadX509KeyPair(servers[0].Path("/var/lib/rancher/k3s/agent/client-kubelet.crt"),
		servers[0].Path("/var/lib/rancher/k3s/agent/client-kubelet.key"))
	s.Must(err)
	client := http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{DialContext: watcher.DialContext,
		TLSClientConfig: &tls.Config{InsecureSkipVerify: true, Certificates: []tls.Certificate{cert}}}}
	ctx, stop := context.WithCancel(t.Context())
	result := make(chan []string, 1)
	go func() {
		var seen []string
		for ; ctx.Err() == nil; time.Sleep(200 * time.Millisecond) {
			var down string
			for _, n := range servers {
				// Its etcd check is left out: that fails on every server for a moment when the leader goes.
				answer, err := client.Get(fmt.Sprintf("https://%s:6443/readyz?exclude=etcd&exclude=etcd-readiness",
					n.Addr))
				if err != nil || answer.Body.Close() != nil || answer.StatusCode != http.StatusOK {
					down += n.Name
				}
			}
			seen = append(seen, down)
		}
		result <- slices.Compact(seen)
	}()
	return func() []string { stop(); return <-result }
}

func TestLifecycleRebootsOneServerAtATime(t *testing.T) {
	s := newScene(t, leanServers)
	a, b, c := startServers(s)
	agent := s.Native("agent", config.RoleAgent)
	agent.Start()
	s.AwaitJoined(agent.Addr)
	s.MustKubectl("cordon", "c")

	down := watchServers(t, s, a, b, c)
	mustCLI(s, "reboot", "--all")
	if got := down(); !slices.Equal(got, []string{"", "a", "", "b", "", "c", ""}) {
		t.Errorf("the servers that were down, in order: %q", got)
	}
	for _, n := range []*scenario.Native{a, b, c, agent} {
		wantInOrder(t, n.Name+"'s log", n.Process.Log(), "drained", "booting again", "joined as")
	}
	got := s.MustKubectl("get", "nodes", "-o", `jsonpath={.items[?(@.spec.unschedulable==true)].metadata.name}`)
	if got != "c" {
		t.Errorf("the cordoned nodes are %q, and the administrator cordoned c", got)
	}
	a.AwaitEtcd("a", "b", "c")

	a.Put("/stays-down", "")
	wantRefusal(t, s, "stopped at a, after 0 of 4: a is not back", "reboot", "--all", "--timeout", "20s")
	wantRefusal(t, s, "would lose its quorum, as a is down", "reboot", "b")
	wantRefusal(t, s, "nothing was rebooted", "reboot", "--all")
	mustCLI(s, "reboot", "agent")
	if boots := strings.Count(b.Process.Log(), "booting again"); boots != 1 {
		t.Errorf("b has rebooted %d times", boots)
	}
}
