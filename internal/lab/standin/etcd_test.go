//go:build linux && e2e

package main

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
)

const voters = `jsonpath={.items[*].status.conditions[?(@.type=="EtcdIsVoter")].status}`

// hasMembers waits until etcdctl lists n voting members, and no others.
func (m *machine) hasMembers(n int) {
	m.t.Helper()
	tls := m.path(dataDir, "server/tls/etcd")
	must(m.t, lab.Eventually(waitLimit, func() error {
		out, err := m.net.Output(m.tools+"/bin/etcdctl", "--endpoints=https://127.0.0.1:2379",
			"--cacert="+tls+"/server-ca.crt",
			"--cert="+tls+"/client.crt", "--key="+tls+"/client.key", "member", "list")
		if err == nil && (strings.Count(out, ", false") != n || strings.Contains(out, ", true")) {
			err = fmt.Errorf("want %d voters:\n%s", n, out)
		}
		return err
	}))
}

func TestThreeServers(t *testing.T) {
	s := newScene(t)
	one, two, three := s.machine("one"), s.machine("two"), s.machine("three")

	// The first begins as a lone server, so that its data has to be migrated.
	one.start("server").logs(running)
	one.kubectl("create", "configmap", "kept")
	one.start("server", "cluster-init: true").logs(running)
	url, token := one.serverLine(), "token: "+one.read(dataDir+"server/token")

	two.start("server", url, "token: wrong").logs("fatal.*401")
	two.start("server", url, token, "cluster-domain: other").logs("critical configuration mismatched: cluster-domain")
	two.start("server", url, token)
	three.start("server", url, token)
	two.logs(running)
	three.logs(running)
	three.shows("True True True", "get", "nodes", "-l", etcdLabel, "-o", voters)
	three.kubectl("get", "configmap", "kept")
	one.hasMembers(3)

	// An agent restarts from its saved list while its first server is down.
	a := s.machine("a")
	a.start("agent", url, token).logs(running)
	must(t, lab.Eventually(waitLimit, func() error {
		if list := a.read(dataDir + "agent/etc/k3s-agent-load-balancer.json"); strings.Count(list, ":6443") != 4 {
			return fmt.Errorf("want the URL and three servers: %s", list)
		}
		return nil
	}))
	one.Kill()
	a.start("agent", url, token).logs(running)

	// The wiped first server is refused until its Node, and with it its member, is gone.
	must(t, os.RemoveAll(one.root))
	url = two.serverLine()
	one.start("server", url, token).logs("duplicate node name found")
	two.kubectl("delete", "node", "one")
	two.hasMembers(2)
	one.start("server", url, token).logs(running)
	two.hasMembers(3)

	moveTo := func(addr netip.Addr) {
		three.Kill()
		_, err := three.net.Output("sh", "-ec", fmt.Sprintf(
			"ip -4 address flush dev eth0; ip address add %s/24 dev eth0; ip route add default via %s",
			addr, s.lan.Addr))
		must(t, err)
		three.start("server", url, token)
	}
	moveTo(s.lan.Nth(5))
	three.logs("fatal.*is a not a member of the etcd cluster")
	moveTo(three.net.Addr)
	three.logs(running)

	// Without a quorum a server waits, and goes on when it has one.
	one.Kill()
	three.Kill()
	two.start("server", token).logs("Waiting for etcd server.*Timeout")
	if !two.Running() || strings.Contains(two.Log(), running) {
		t.Fatalf("a server without a quorum did not wait:\n%s", two.Log())
	}
	one.start("server", url, token)
	three.start("server", url, token).logs(running)
	two.logs(running)

	// A member that is removed while it runs leaves a tombstone and exits.
	two.kubectl("delete", "node", "three")
	three.logs("has been removed from the cluster")
	wantError(t, three.Wait(time.Minute), "exit status 1")
	three.read(dataDir + etcdDir + "/tombstone")
	two.hasMembers(2)
}
