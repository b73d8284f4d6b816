//go:build linux

package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	memberFile   = paths.NodeDir + "/member.json"
	passwordFile = "/etc/rancher/node/password"
)

func startServer(s *scenario.Scene) *scenario.Native {
	s.T.Helper()
	server := s.Native("server", config.RoleInit)
	server.Start(fast...)
	s.AwaitJoined(server.Addr)
	s.UseNative(server)
	return server
}

func awaitLog(s *scenario.Scene, n *scenario.Native, pattern string) {
	s.T.Helper()
	_, err := n.Process.WaitLog(pattern, s.Timeout)
	s.Must(err)
}

// Each fault must be named as itself, and repaired with nothing done on the agent.
func TestStorageJoinFaultsAreRepaired(t *testing.T) {
	s := newScene(t, "")
	server, agent := startServer(s), s.Native("agent", config.RoleAgent)
	var repaired []string
	repairs := func(code reason.Code) {
		t.Helper()
		awaitLog(s, agent, `enrolling again.*`+string(code)+`[\s\S]*joined as agent`)
		s.AwaitReady("agent")
		repaired = append(repaired, string(code))
		if got := strings.Count(agent.Process.Log(), "enrolling again"); got != len(repaired) {
			t.Fatalf("after %s, the agent has enrolled again %d times", repaired, got)
		}
	}

	expireToken := func() {
		member := fromJSON[state.Member](t, agent.Path(memberFile))
		member.TokenExpires = time.Now().Add(-time.Minute)
		agent.Put(memberFile, toJSON(t, member))
		// Kubernetes deletes a token that has run out.
		s.MustKubectl("-n", "kube-system", "delete", "secrets",
			"--field-selector", "type=bootstrap.kubernetes.io/token")
	}

	// k3s cannot reach its server until the token has run out.
	_, err := agent.Output("nft", "add table inet t; add chain inet t c { type filter hook output priority 0; }; "+
		"add rule inet t c tcp dport 6443 reject")
	s.Must(err)
	agent.Start()
	awaitLog(s, agent, "starting k3s-agent")
	agent.PowerCut()
	expireToken()
	_, err = agent.Output("nft", "delete table inet t")
	s.Must(err)
	agent.Start("-speed", "3")
	repairs(reason.TokenExpired)
	password := readFile(t, agent.Path(passwordFile))

	s.MustKubectl("delete", "node", "agent")
	repairs(reason.NodeDeleted)

	// A certificate that is of no use counts as none, and the token ran out long ago.
	agent.PowerCut()
	expireToken()
	time.Sleep(11 * time.Second) // the API server believes a token that it has accepted for ten seconds more
	agent.Put("/var/lib/rancher/k3s/agent/client-kubelet.crt", "damaged")
	agent.Start("-speed", "3")
	repaired = nil
	repairs(reason.TokenExpired)

	server.PowerCut()
	server.Move(s.LAN.Nth(5))
	server.Start()
	repairs(reason.ServerMoved)

	oldCA := readFile(t, agent.Path("/var/lib/rancher/k3s/agent/server-ca.crt"))
	rotateCA(t, server)
	server.PowerCut()
	server.Start()
	repairs(reason.CAChanged)

	aside, _ := filepath.Glob(agent.Path("/var/lib/rancher/k3s/prole-set-aside/*/server-ca.crt"))
	if len(aside) == 0 || readFile(t, aside[len(aside)-1]) != oldCA {
		t.Errorf("the old CA is not set aside, in %q", aside)
	}
	if readFile(t, agent.Path(passwordFile)) != password {
		t.Error("the node password has changed")
	}

	// On a server, a token that differs from the data's is not repaired, and k3s is not started with it.
	const tokenFile = "/etc/rancher/k3s/prole-token"
	token := readFile(t, server.Path(tokenFile))
	server.PowerCut()
	server.Put(tokenFile, "another\n")
	server.Start(fast...)
	s.AwaitBlocked(server.Addr, reason.TokenDrift)
	if strings.Contains(server.Process.Log(), "starting k3s") {
		t.Error("k3s was started with the wrong token")
	}
	server.Put(tokenFile, token)
	s.AwaitJoined(server.Addr)
}

// rotateCA does what `k3s certificate rotate-ca --force` does: it puts an unrelated CA into the datastore.
func rotateCA(t *testing.T, server *scenario.Native) {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		t.Fatal(err)
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "rotated"}, NotBefore: time.Now().Add(-time.Hour),
		NotAfter: time.Now().Add(time.Hour),
		IsCA:     true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	cert, certErr := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	secret, keyErr := x509.MarshalECPrivateKey(key)
	if err := errors.Join(certErr, keyErr); err != nil {
		t.Fatal(err)
	}
	type file struct {
		Timestamp time.Time
		Content   []byte
	}
	data := fromJSON[struct {
		PasswordDigest string
		Files          map[string]file
	}](t, server.Path("/run/standin/bootstrap.json"))
	data.Files["server-ca.crt"] = file{time.Now(), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})}
	data.Files["server-ca.key"] = file{
		time.Now(), pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: secret}),
	}
	tools, toolsErr := lab.ToolsDir()
	_, putErr := server.Output(filepath.Join(tools, "bin/etcdctl"), "--endpoints=http://127.0.0.1:2399", "put",
		"/bootstrap/standin", toJSON(t, data))
	if err := errors.Join(toolsErr, putErr); err != nil {
		t.Fatal(err)
	}
}

func TestStorageHungK3sAndDamagedBinaryAreRepaired(t *testing.T) {
	s := newScene(t, "")
	startServer(s)
	agent := s.Native("agent", config.RoleAgent)
	agent.Start("-speed", "30")
	s.AwaitJoined(agent.Addr)

	// Damage changes a file's bytes, but neither its size nor its time.
	binary := agent.Path(paths.K3sBinary)
	good := readFile(t, binary)
	info, err := os.Stat(binary)
	s.Must(err)
	agent.Put(paths.K3sBinary, strings.Repeat("\x00", 4096)+good[4096:])
	s.Must(errors.Join(os.Chmod(binary, 0o755), os.Chtimes(binary, time.Time{}, info.ModTime())))
	agent.SignalK3s(syscall.SIGSTOP)

	awaitLog(s, agent, `k3s does not answer[\s\S]*restored k3s[\s\S]*joined as agent`)
	if readFile(t, binary) != good {
		t.Error("the binary is not the one that was flashed")
	}
	if strings.Contains(agent.Process.Log(), "enrolling again") {
		t.Error("a hung k3s was taken for a fault of the join")
	}
}

func TestStorageHealthyNodeIsLeftAlone(t *testing.T) {
	s := newScene(t, "registries: {mirrors: {docker.io: {endpoint: ['https://mirror.example']}}}")
	nodes := []*scenario.Native{s.Native("server", config.RoleInit), s.Native("agent", config.RoleAgent)}
	const dropIn = "/etc/rancher/k3s/config.yaml.d/mine.yaml"
	nodes[1].Put(dropIn, "node-label+: [mine=yes]\n")
	for _, n := range nodes {
		n.Start("-speed", "8", "-pause", "30ms")
	}
	for _, n := range nodes {
		s.AwaitJoined(n.Addr)
	}
	s.UseNative(nodes[0])
	s.AwaitKubectl("the user's drop-in is in force", "yes", "get", "node", "agent",
		"-o", "jsonpath={.metadata.labels.mine}")
	wantContains(t, "registries.yaml", readFile(t, nodes[1].Path("/etc/rancher/k3s/registries.yaml")),
		"https://mirror.example")

	for _, n := range nodes {
		before, pid, log, passes := stamps(t, n), readFile(t, n.Path("/run/k3s.pid")), n.Process.Log(), n.Passes()
		s.Await(n.Name+" has made a hundred more passes", func() error {
			if made := n.Passes() - passes; made < 100 {
				return fmt.Errorf("it has made %d", made)
			}
			return nil
		})
		after := stamps(t, n)
		maps.DeleteFunc(after, func(path, stamp string) bool { return before[path] == stamp })
		if len(after) > 0 || len(before) < 20 {
			t.Errorf("of %s's %d files, these were touched: %v", n.Name, len(before), after)
		}
		since := strings.TrimPrefix(n.Process.Log(), log)
		if readFile(t, n.Path("/run/k3s.pid")) != pid || strings.Contains(since, "starting") {
			t.Errorf("%s restarted k3s:\n%s", n.Name, since)
		}
	}
}

// stamps describes every file and directory of a node, but for what is in memory or is k3s's to write.
func stamps(t *testing.T, n *scenario.Native) map[string]string {
	t.Helper()
	all := map[string]string{}
	err := filepath.WalkDir(n.Path("/"), func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if path == n.Path("/run") || path == n.Path("/var/lib/rancher/k3s") {
			return fs.SkipDir
		}
		info, err := entry.Info()
		if err == nil {
			stat := info.Sys().(*syscall.Stat_t)
			all[path] = fmt.Sprint(stat.Ino, stat.Ctim)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return all
}
