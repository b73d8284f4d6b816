//go:build linux && e2e

package e2e

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"filippo.io/age"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/backup"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestDay2RestoresSQLite(t *testing.T) {
	s := newScene(t, "k3s: {server: {disable-scheduler: true}}")
	server := s.Native("old", config.RoleInit)
	server.Start(fast...)
	s.AwaitJoined(server.Addr)
	passphrase := filepath.Join(s.Lab.Dir(), "passphrase")
	s.Must(os.WriteFile(passphrase, []byte("correct horse\r\n"), 0o600))
	restoreAfterLoss(t, s, []*scenario.Native{server}, []string{"--passphrase-file", passphrase},
		[]string{"--passphrase-file", passphrase})
}

func TestDay2RestoresEtcd(t *testing.T) {
	s := newScene(t, `servers: 3
k3s: {server: {disable-scheduler: true, etcd-snapshot-compress: true, etcd-snapshot-dir: /var/lib/rancher/snapshots,
  etcd-snapshot-name: mine, etcd-snapshot-retention: 1, etcd-s3: true, etcd-s3-bucket: none}}`)
	a, b, c := startServers(s)
	identity, err := age.GenerateX25519Identity()
	s.Must(err)
	key := filepath.Join(s.Lab.Dir(), "key.txt")
	s.Must(os.WriteFile(key, []byte(identity.String()+"\n"), 0o600))
	fresh := restoreAfterLoss(t, s, []*scenario.Native{a, b, c}, []string{"--recipient", identity.Recipient().String()},
		[]string{"--identity", key})
	fresh.AwaitEtcd("fresh")

	s.Say("two servers that were only off come back, with a quorum of their own")
	b.Start("-speed", "2")
	c.Start("-speed", "2")
	fresh.AwaitEtcd("fresh", "b", "c")
	s.AwaitJoined(b.Addr)
	aside, _ := filepath.Glob(b.Path("/var/lib/rancher/k3s/prole-set-aside/*/server/db/etcd/member/wal"))
	if len(aside) != 1 {
		t.Errorf("its old datastore is set aside as %v", aside)
	}
	s.UseNative(b)
	wantContains(t, "the ConfigMaps", s.MustKubectl("get", "configmaps", "-o", "name"), "before")
}

func TestDay2BackupIntoAPipeAndFromADeadServer(t *testing.T) {
	s := newScene(t, "k3s: {server: {disable-scheduler: true, disable-controller-manager: true}}")
	server := startServer(s)
	identity, err := age.GenerateX25519Identity()
	s.Must(err)
	dir := s.Lab.Dir()
	backUp := func(file string) *exec.Cmd {
		cmd := s.Laptop.Command(s.Binary("./cmd/prole-image", "amd64"),
			"backup", file, "--recipient", identity.Recipient().String(), "--config", s.Config)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "TMPDIR="+dir)
		return cmd
	}

	piped, err := backUp("-").Output()
	s.Must(err)
	plain, err := age.Decrypt(bytes.NewReader(piped), identity)
	s.Must(err)
	unpacked := s.Lab.Dir()
	_, _, err = backup.Read(plain, unpacked)
	s.Must(err)
	database, _ := os.ReadFile(filepath.Join(unpacked, "datastore/state.db"))
	log, _ := os.ReadFile(filepath.Join(unpacked, "datastore/state.db-wal"))
	if !bytes.HasPrefix(database, []byte("SQLite format 3")) ||
		!bytes.Contains(append(database, log...), []byte("/registry/minions/server")) {
		t.Error("the backup holds no SQLite database with the Node in it")
	}
	s.AwaitJoined(server.Addr)

	s.Say("the server loses its cable and its power in the midst of one")
	const copied = "/var/lib/rancher/k3s/prole-backup"
	// It is sparse, and keeps the server busy.
	big := server.Path("/var/lib/rancher/k3s/server/db/zeros")
	s.Must(errors.Join(os.WriteFile(big, nil, 0o600), os.Truncate(big, 200<<20)))
	command := s.Lab.Start("backup", backUp("cut.age"))
	for err = os.ErrNotExist; err != nil && command.Running(); _, err = os.Stat(server.Path(copied)) {
		time.Sleep(time.Millisecond)
	}
	_, err = server.Output("ip", "link", "set", "eth0", "down")
	s.Must(err)
	server.PowerCut()
	if err := command.Wait(time.Minute); err == nil || !strings.Contains(command.Log(), "has not answered") {
		t.Errorf("the backup ends with %v: %s", err, command.Log())
	}
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("the operator is left with %v", left)
	}
	_, err = server.Output("ip", "link", "set", "eth0", "up")
	s.Must(err)
	server.Move(server.Addr)
	server.Start(fast...)
	s.AwaitJoined(server.Addr)
	if _, err := os.Stat(server.Path(copied)); err == nil {
		t.Error("the copy stays on the server")
	}
}

// restoreAfterLoss takes a backup, cuts the power of every server, and restores on a new machine, which it returns.
func restoreAfterLoss(
	t *testing.T, s *scenario.Scene, servers []*scenario.Native, sealWith, openWith []string,
) *scenario.Native {
	agent := s.Native("agent", config.RoleAgent)
	agent.Start("-speed", "4")
	cluster := s.AwaitJoined(agent.Addr).ClusterID
	s.UseNative(servers[0])
	uid := nodeUID(s, "agent")
	s.MustKubectl("create", "configmap", "before", "--from-literal=a=kept")
	file := filepath.Join(s.Lab.Dir(), "backup.age")
	wantContains(t, "backup", output(s, append([]string{"backup", file}, sealWith...)...), "is verified")
	wantRefusal(t, s, "replaces no file", append([]string{"backup", file}, sealWith...)...)
	for _, n := range servers {
		s.AwaitJoined(n.Addr)
		if left, _ := filepath.Glob(n.Path("/var/lib/rancher/k3s/prole-backup")); left != nil {
			t.Errorf("a copy stays in %s", left)
		}
	}
	s.MustKubectl("create", "configmap", "after")
	whole := readFile(t, file)
	token := strings.TrimSpace(readFile(t, servers[0].Path("/etc/rancher/k3s/prole-token")))
	if strings.Contains(whole, token) || !strings.HasPrefix(whole, "age-encryption.org/v1") {
		t.Error("the backup is not encrypted")
	}
	for _, n := range servers {
		n.PowerCut()
	}

	fresh := s.Native("fresh", config.RoleAuto)
	fresh.Start("-speed", "2")
	s.AwaitBlocked(fresh.Addr, reason.NoServer)
	restore := func(file string) []string { return append([]string{"restore", file, "fresh", "--yes"}, openWith...) }
	altered := []byte(whole)
	altered[len(altered)/2] ^= 1
	for _, text := range []string{whole[:len(whole)-1], whole[:len(whole)/2], string(altered)} {
		s.Must(os.WriteFile(file+".bad", []byte(text), 0o600))
		wantRefusal(t, s, "nothing was changed", restore(file+".bad")...)
	}
	left, _ := filepath.Glob(fresh.Path("/var/lib/rancher/k3s/*"))
	if len(left) > 0 || strings.Contains(fresh.Process.Log(), "restores") {
		t.Errorf("a bad backup has reached the machine: %v", left)
	}

	mustCLI(s, restore(file)...)
	s.UseNative(fresh)
	got := s.MustKubectl("get", "configmaps", "before", "after",
		"--ignore-not-found", "-o", "jsonpath={..metadata.name} {..data.a}")
	if got != "before kept" {
		t.Errorf("the restored ConfigMaps are %q", got)
	}
	s.AwaitStatus(agent.Addr, "is back", func(m protocol.Status) bool {
		return m.State == protocol.StateJoined && m.ClusterID == cluster &&
			strings.Contains(readFile(t, agent.Path("/etc/rancher/k3s/config.yaml")), fresh.Addr.String())
	})
	s.AwaitReady("agent")
	s.AwaitKubectl("the old servers' Nodes are gone", "agent fresh", "get", "nodes",
		"-o", "jsonpath={.items[*].metadata.name}")
	if nodeUID(s, "agent") != uid {
		t.Error("the agent is another Node")
	}
	return fresh
}

// The datastore brings an operator's rights back, and the server that has been running all along must end them again.
func TestDay2RestoreKeepsARevocation(t *testing.T) {
	s := newScene(t, "k3s: {server: {disable-scheduler: true}}")
	server := s.Native("server", config.RoleInit)
	server.Start(fast...)
	s.AwaitJoined(server.Addr)
	dir := filepath.Dir(s.Config)
	mustCLI(s, "operator", "add", "on-call", "-o", filepath.Join(dir, project.OperatorFile))
	theirs := login(t, s, copyProject(t, s, project.OperatorFile))
	file, passphrase := filepath.Join(dir, "backup.age"), filepath.Join(dir, "passphrase")
	s.Must(os.WriteFile(passphrase, []byte("correct horse"), 0o600))
	mustCLI(s, "backup", file, "--passphrase-file", passphrase)
	s.AwaitJoined(server.Addr)
	mustCLI(s, "revoke", "on-call", "--yes")
	mustCLI(s, "restore", file, "server", "--yes", "--passphrase-file", passphrase)
	wantForbidden(t, "the revoked operator", theirs)
}
