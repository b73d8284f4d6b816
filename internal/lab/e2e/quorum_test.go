//go:build linux && e2e

package e2e

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestLifecycleKeepsTheQuorum(t *testing.T) {
	nodes := named("alpha", "bravo", "charlie")
	s := newScene(t, leanServers+nodes)
	a := s.Native("alpha", config.RoleInit).Provision()
	b, c := s.Native("bravo", config.RoleServer).Provision(), s.Native("charlie", config.RoleServer).Provision()
	for _, n := range []*scenario.Native{a, b, c} {
		n.Start("-speed", "3")
		s.AwaitJoined(n.Addr)
	}
	s.UseNative(a)
	lock := []string{"-n", "kube-system", "get", "configmap", "prole-stop-lock", "-o", "jsonpath={.data.v1}"}

	// A server that has just joined looks once for a lock of its own.
	passes := c.Passes()
	s.Await("charlie has settled", func() error {
		if c.Passes() < passes+10 {
			return errors.New("it has only just joined")
		}
		return nil
	})

	s.Say("a server that is still up has the lock, and returns it by itself once it is back")
	s.MustKubectl("-n", "kube-system", "create", "configmap", "prole-stop-lock", fmt.Sprintf(
		`--from-literal=v1={"server": "charlie", "by": "owner", "why": "a reboot", "taken": %q, "for": %d}`,
		time.Now().Format(time.RFC3339), time.Hour))
	wantRefusal(t, s, "charlie has the lock for a reboot by owner", "reboot", "bravo")
	wantRefusal(t, s, "charlie has the lock", "remove", "bravo", "--yes")
	s.AwaitReady("bravo")
	wantRefusal(t, s, "charlie is not back", "reboot", "charlie", "--timeout", "1s")
	s.AwaitKubectl("the lock is free", "{}", lock...)

	s.Say("a failed install leaves neither its cordon nor the lock")
	wantRefusal(t, s, "no system to install", "install", "charlie", "sdb", "--yes")
	wantContains(t, "charlie's log", c.Process.Log(), "cordoned")
	s.AwaitJoined(c.Addr)
	s.AwaitReady("charlie")
	s.AwaitKubectl("the lock is free", "{}", lock...)

	s.Say("a server is blocked before it looks at k3s, which then dies")
	c.Put("/etc/rancher/k3s/prole-token", "")
	s.AwaitBlocked(c.Addr, reason.TokenDrift)
	c.SignalK3s(syscall.SIGTERM)
	s.Await("its etcd is gone", func() error {
		if conn, err := s.Laptop.DialContext(t.Context(), "tcp", c.Addr.String()+":2379"); err == nil {
			return errors.Join(errors.New("it answers"), conn.Close())
		}
		return nil
	})
	s.Configure(leanServers + "\nregistries: {mirrors: {docker.io: {endpoint: [\"https://mirror.invalid\"]}}}" + nodes)
	pids := func() string { return readFile(t, a.Path("/run/k3s.pid")) + " " + readFile(t, b.Path("/run/k3s.pid")) }
	before := pids()
	stops := [][]string{
		{"reboot", "bravo"}, {"apply", "bravo", "--yes"},
		{"token", "rotate", "--yes"}, {"install", "bravo", "sdb", "--yes"},
	}
	for _, command := range slices.Concat(stops, [][]string{{"remove", "bravo", "--yes", "--force"}}) {
		wantRefusal(t, s, "would lose its quorum, as charlie is down", command...)
	}

	s.Say("one of two voters stops only by force")
	c.PowerCut()
	mustCLI(s, "remove", "charlie", "--yes")
	for _, command := range slices.Concat(stops, [][]string{{"upgrade", "v1.99.0+k3s1", "--yes"}}) {
		wantRefusal(t, s, "it has two voters", command...)
	}
	if pids() != before {
		t.Fatal("a k3s was restarted")
	}
	mustCLI(s, "apply", "bravo", "--yes", "--force")
	if now := pids(); strings.Fields(now)[1] == strings.Fields(before)[1] {
		t.Error("bravo's k3s was not restarted")
	}
	s.AwaitStatus(b.Addr, "has the revision", func(m protocol.Status) bool { return m.Revision == 1 && m.Trial == nil })
	mustCLI(s, "token", "rotate", "--yes", "--force")
	a.AwaitEtcd("alpha", "bravo")
	s.AwaitKubectl("the lock is free", "{}", lock...)
}
