//go:build linux && e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// installerUnit is a unit as k3s's installer script lays it out, with each argument quoted on a line of its own.
func installerUnit(name, command string, args ...string) string {
	text := fmt.Sprintf("[Unit]\nWants=network-online.target\nAfter=network-online.target\n\n[Install]\n"+
		"WantedBy=multi-user.target\n\n"+
		"[Service]\nType=notify\nEnvironmentFile=-/etc/default/%%N\nEnvironmentFile=-/etc/systemd/system/%s.env\n"+
		"KillMode=process\nDelegate=yes\n"+
		"TimeoutStartSec=0\nRestart=always\nRestartSec=5s\nExecStartPre=-/sbin/modprobe br_netfilter\n"+
		"ExecStartPre=-/sbin/modprobe overlay\n"+
		"ExecStart=/usr/local/bin/k3s \\\n    %s \\\n", name, command)
	for _, arg := range args {
		text += "\t'" + arg + "' \\\n"
	}
	return text + "\n"
}

func makeBundle(s *scenario.Scene) string {
	s.T.Helper()
	file := filepath.Join(s.Lab.Dir(), "bundle.tar.gz")
	mustCLI(s, "bundle", "--board", "x86", "--k3s", s.Binary(scenario.StandIn, "amd64"), "-o", file)
	return file
}

func TestDay2AdoptsAClusterOfOthers(t *testing.T) {
	s := newScene(t, "servers: 3")
	theirs := func(name, unit, command string, args ...string) *scenario.Native {
		n := s.Native(name, config.RoleAuto).Unmanage()
		args = append(args, "--node-name", name)
		n.Put("/etc/systemd/system/"+unit, installerUnit(unit, command, args...))
		n.Put("/etc/systemd/system/multi-user.target.wants/"+unit, "")
		n.StartK3s(append([]string{command}, args...)...)
		return n
	}
	shared := []string{"--token=hunter2", "--disable-scheduler", "--cluster-cidr", "10.52.0.0/16"}
	first := theirs("first", "k3s.service", "server", append(shared, "--cluster-init", "--data-dir", "/srv/k3s")...)
	url := "https://" + first.Addr.String() + ":6443"
	s.UseNative(first)
	s.AwaitReady("first")
	second := theirs("second", "k3s.service", "server", append(shared, "--server", url)...)
	worker := theirs("worker", "k3s-node.service", "agent", "--token", "hunter2", "--server", url)
	s.AwaitReady("second")
	s.AwaitReady("worker")
	uids := func() string {
		return s.MustKubectl("get", "nodes", "first", "second", "worker", "-o", "jsonpath={.items[*].metadata.uid}")
	}
	before := uids()

	s.Say("an image joins by URL and token")
	s.Configure(fmt.Sprintf("external: {url: %q, token: %q}",
		url, strings.TrimSpace(readFile(t, first.Path("/srv/k3s/server/agent-token")))) + named("guest"))
	guest := s.Native("guest", config.RoleAgent).Provision()
	guest.Start()
	s.AwaitJoined(guest.Addr)
	s.AwaitReady("guest")
	s.Must(guest.Drain())
	s.AwaitKubectl("it drains", "true", "get", "node/guest", "-o", "jsonpath={.spec.unschedulable}")
	mustCLI(s, "operator", "add", "on-call", "-o", filepath.Join(filepath.Dir(s.Config), project.OperatorFile))
	onCall := copyProject(t, s, project.OperatorFile)
	awaitAnswers(s, "the new operator", onCall, "guest")
	mustCLI(s, "revoke", "on-call", "--yes")
	awaitAnswers(s, "the revoked operator", onCall)
	guest.PowerCut()
	s.MustKubectl("delete", "node/guest")

	s.Configure("servers: 3")
	file := makeBundle(s)
	adopt := func(n *scenario.Native) {
		t.Helper()
		out, err := n.Firstboot("install", file, "--dry-run")
		s.Must(err)
		if _, err := os.Stat(n.Path(paths.BootDiskDir)); err == nil ||
			!strings.Contains(out, n.Name+", with its data in") || strings.Contains(out, "hunter2") {
			t.Errorf("a dry run has written, or says:\n%s", out)
		}
		_, err = n.Firstboot("install", file)
		s.Must(err)
		n.PowerCut()
		n.Start("-speed", "2")
	}
	worker.Put("/proc/net/route",
		"Iface\tDestination\tGateway\nveth1\t00000000\t00000000\nbr-lan\t00000000\t010200C0\n")
	if _, err := worker.Firstboot("install", file); err == nil || !strings.Contains(err.Error(), "br-lan") {
		t.Errorf("with an uplink that would be left unmanaged: %v", err)
	}
	s.Must(os.Remove(worker.Path("/proc/net/route")))

	s.Say("the agent is first, and runs on while it waits")
	adopt(worker)
	s.AwaitBlocked(worker.Addr, reason.NotAdopted)
	s.AwaitReady("worker")
	s.Say("one of two voters is adopted only once its owner has stopped its k3s")
	if _, err := first.Firstboot("install", file); err == nil || !strings.Contains(err.Error(), "two voters") {
		t.Fatalf("with its k3s running: %v", err)
	}
	first.PowerCut()
	adopt(first)
	cluster := s.AwaitJoined(first.Addr).ClusterID
	s.AwaitJoined(worker.Addr)

	s.Say("new machines take the one server slot that no server has, and then become agents")
	for _, card := range []struct {
		name string
		role config.Role
	}{{"third", config.RoleServer}, {"fourth", config.RoleAgent}} {
		n := s.Native(card.name, config.RoleAuto)
		n.Start("-speed", "2")
		if m := s.AwaitJoined(n.Addr); m.Role != card.role || m.ClusterID != cluster {
			t.Fatalf("want a %s of %.12s:\n%s", card.role, cluster, m)
		}
	}
	adopt(second)
	s.AwaitStatus(second.Addr, "is a member", func(m protocol.Status) bool {
		return m.State == protocol.StateJoined && m.ClusterID == cluster
	})
	second.AwaitEtcd("first", "second", "third")
	if uids() != before {
		t.Error("a Node has been replaced")
	}
	wantContains(t, "the copy of its unit",
		readFile(t, worker.Path(paths.BootDiskDir+"/replaced/etc/systemd/system/k3s-node.service")), "--server")
	wantContains(t, "its config", readFile(t, first.Path("/etc/rancher/k3s/config.yaml")),
		"data-dir: /srv/k3s", "10.52.0.0/16")
	if _, err := first.Firstboot("install", file); err == nil || !strings.Contains(err.Error(), "a node already") {
		t.Errorf("a second install: %v", err)
	}
	if out := output(s, "apply", "first", "--dry-run"); out != "first:\n  nothing to change" {
		t.Errorf("an adopted server differs from its own config:\n%s", out)
	}
}
