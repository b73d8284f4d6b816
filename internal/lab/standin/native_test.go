//go:build linux

package main

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/labtest"
)

const (
	dataDir   = "/var/lib/rancher/k3s/"
	waitLimit = 3 * time.Minute
	running   = "up and running"
)

// TestMain lets the test binary serve as the stand-in.
func TestMain(m *testing.M) {
	if os.Getenv("STANDIN_ROOT") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

type scene struct {
	t     *testing.T
	lab   *lab.Lab
	lan   *lab.LAN
	tools string
	env   []string
}

func newScene(t *testing.T) *scene {
	labtest.Root(t)
	tools, err := lab.ToolsDir()
	if err != nil {
		labtest.Lacking(t, err.Error())
	}
	l := lab.New(t)
	return &scene{t: t, lab: l, lan: l.LAN(lab.LANConfig{DHCP: true, Router: true}), tools: tools}
}

// A machine is a namespace and a root directory for the stand-in's native mode.
type machine struct {
	*scene
	*lab.Process
	host
	net *lab.Host
}

func (s *scene) machine(name string) *machine {
	return &machine{scene: s, net: s.lan.Host(name), host: host{root: s.lab.Dir()}}
}

// start runs the stand-in, in place of any earlier run, with these lines as its configuration.
func (m *machine) start(role string, config ...string) *machine {
	m.t.Helper()
	if m.Process != nil {
		m.Kill()
	}
	must(m.t, writeFile(m.path(configFile), []byte("node-name: "+m.net.Name+"\n"+strings.Join(config, "\n")), 0o600))
	self, err := os.Executable()
	must(m.t, err)
	cmd := m.net.Command(self, role)
	cmd.Env = append([]string{"STANDIN_ROOT=" + m.root, "STANDIN_TOOLS=" + m.tools}, m.env...)
	m.Process = m.lab.Start(m.net.Name, cmd)
	return m
}

func (m *machine) logs(pattern string) {
	m.t.Helper()
	_, err := m.WaitLog(pattern, waitLimit)
	must(m.t, err)
}

func (m *machine) read(path string) string {
	m.t.Helper()
	data, err := os.ReadFile(m.path(path))
	must(m.t, err)
	return strings.TrimSpace(string(data))
}

func (m *machine) serverLine() string { return fmt.Sprintf("server: https://%s:6443", m.net.Addr) }

func (m *machine) kubectl(args ...string) string {
	m.t.Helper()
	out, err := m.net.Kubectl(m.path(adminKubeconfig), args...)
	must(m.t, err)
	return out
}

// shows waits until kubectl prints want.
func (m *machine) shows(want string, args ...string) {
	m.t.Helper()
	must(m.t, lab.Eventually(waitLimit, func() error {
		got, err := m.net.Kubectl(m.path(adminKubeconfig), args...)
		if err == nil && got != want {
			err = fmt.Errorf("kubectl %v printed %q, want %q", args, got, want)
		}
		return err
	}))
}

// bootstrapToken creates a token's Secret and returns its secure form.
func (m *machine) bootstrapToken(id string, ttl time.Duration) string {
	m.t.Helper()
	const secret = "0123456789abcdef"
	m.kubectl("-n", "kube-system", "create", "secret", "generic", "bootstrap-token-"+id,
		"--type=bootstrap.kubernetes.io/token",
		"--from-literal=token-id="+id, "--from-literal=token-secret="+secret,
		"--from-literal=usage-bootstrap-authentication=true",
		"--from-literal=auth-extra-groups=system:bootstrappers:k3s:default-node-token",
		"--from-literal=expiration="+time.Now().Add(ttl).UTC().Format(time.RFC3339))
	hash, _, _ := strings.Cut(m.read(dataDir+"server/token"), "::")
	return hash + "::" + id + "." + secret
}

func TestAgentAgainstRealAPIServer(t *testing.T) {
	s := newScene(t)
	server := s.machine("server").start("server", "agent-token: for-agents", "disable-scheduler: true",
		"disable-controller-manager: true")
	server.logs(running)
	url, good := server.serverLine(), server.bootstrapToken("abcdef", time.Hour)
	expired := server.bootstrapToken("oldold", -time.Hour)

	a := s.machine("a")
	a.start("agent", url, "token: K10"+strings.Repeat("0", 64)+good[67:]).logs("token CA hash does not match")
	a.start("agent", url, "token: "+expired).logs("server is not ready.*401")
	a.start("agent", url, "token: "+server.read(dataDir+"server/token")).logs("server is not ready.*401")
	a.start("agent", url, "token: "+good, "node-label: [disk=ssd]", "node-taint: [first=1:NoSchedule]").logs(running)

	asNode := func(want string, args ...string) {
		t.Helper()
		_, err := a.net.Kubectl(a.path(dataDir, "agent/kubelet.kubeconfig"), args...)
		wantError(t, err, want)
	}
	asNode("", "cordon", "a")
	asNode("is not allowed to modify taints", "taint", "node", "a", "later=1:NoSchedule")
	asNode("is not allowed to modify labels", "label", "node", "a", "node-role.kubernetes.io/worker=true")
	asNode(`User "system:node:a" cannot`, "get", "secrets")

	// The certificate stands in for a dead token. Labels are merged again; taints are not.
	a.start("agent", url, "token: "+expired, "node-label: [rack=2]", "node-taint: [second=2:NoSchedule]").logs(running)
	server.shows("ssd 2 first True", "get", "node", "a", "-o",
		`jsonpath={.metadata.labels.disk} {.metadata.labels.rack} {.spec.taints[?(@.value)].key} `+
			`{.status.conditions[0].status}`)

	must(t, os.Remove(a.path(nodePasswordFile)))
	a.start("agent", url, "token: "+good).logs("Node password rejected")
	a.Kill()
	server.kubectl("delete", "node", "a")
	a.start("agent", url, "token: "+expired).logs("server is not ready.*401")
	server.logs("unable to verify node identity")
	a.start("agent", url, "token: "+good).logs(running)

	server.shows("node/server", "get", "nodes", "-l", controlPlaneLabel, "-o", "name")
	server.start("server", "token: another").logs("encrypted with different token")
}
