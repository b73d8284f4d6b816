//go:build linux && e2e

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// login fetches an operator's kubeconfig, and returns a check of whether the API lets it list Nodes.
func login(t *testing.T, s *scenario.Scene, config string) func() error {
	t.Helper()
	text, err := s.CLIWith(config, "kubeconfig", "--print")
	s.Must(err)
	path := filepath.Join(s.Lab.Dir(), "kubeconfig")
	s.Must(os.WriteFile(path, []byte(text), 0o600))
	check := func() error { _, err := s.Laptop.Kubectl(path, "get", "nodes"); return err }
	s.Must(check())
	return check
}

func wantForbidden(t *testing.T, whose string, check func() error) {
	t.Helper()
	if err := check(); err == nil || !strings.Contains(err.Error(), "Forbidden") {
		t.Errorf("the kubeconfig of %s: %v", whose, err)
	}
}

// awaitAnswers waits until exactly these machines answer to a copy of the project.
func awaitAnswers(s *scenario.Scene, whom, config string, want ...string) {
	s.T.Helper()
	s.Await(fmt.Sprint(want, " answer ", whom), func() error {
		var report struct{ Machines []protocol.Status }
		if out, err := s.CLIWith(config, "status", "--json"); err == nil {
			s.Must(json.Unmarshal([]byte(out), &report))
		} else if !strings.Contains(err.Error(), "no machine of this cluster key answers") {
			return err
		}
		var got []string
		for _, m := range report.Machines {
			got = append(got, m.Name)
		}
		if !slices.Equal(got, want) {
			return fmt.Errorf("%v do", got)
		}
		return nil
	})
}

func TestDay2EndsOperatorsAndKeys(t *testing.T) {
	s := newScene(t, leanServers)
	a, b, c := startServers(s)
	agent, late := s.Native("agent", config.RoleAgent), s.Native("late", config.RoleAgent)
	for _, n := range []*scenario.Native{agent, late} {
		n.Start("-speed", "4")
		s.AwaitJoined(n.Addr)
	}
	everyone := []string{"a", "agent", "b", "c", "late"}
	oldCard := s.Native("old-card", config.RoleAgent)

	dir := filepath.Dir(s.Config)
	mustCLI(s, "operator", "add", "on-call", "-o", filepath.Join(dir, project.OperatorFile))
	onCall := copyProject(t, s, project.OperatorFile)
	awaitAnswers(s, "the new operator", onCall, everyone...)
	theirs, owners := login(t, s, onCall), login(t, s, s.Config)
	for _, args := range [][]string{
		{"revoke", "on-call", "--yes"}, {"key", "replace", "--yes"}, {"operator", "add", "more"},
	} {
		if _, err := s.CLIWith(onCall, args...); err == nil || !strings.Contains(err.Error(), "needs the cluster key") {
			t.Errorf("%v, without the key: %v", args, err)
		}
	}

	s.Say("the operator is revoked while a server and an agent are off")
	late.PowerCut()
	c.PowerCut()
	s.Await("the revocation is taken", func() error { _, err := s.CLI("revoke", "on-call", "--yes"); return err })
	awaitAnswers(s, "the revoked operator", onCall)
	wantForbidden(t, "the revoked operator", theirs)
	s.Must(owners())
	wantRefusal(t, s, "has been an operator before", "operator", "add", "on-call")

	s.Say("the key is replaced while they are still off")
	oldKey := copyProject(t, s, project.KeyFile)
	mustCLI(s, "key", "replace", "--yes")
	awaitAnswers(s, "the new key", s.Config, "a", "agent", "b")
	awaitAnswers(s, "the old key", oldKey)
	wantForbidden(t, "the old key", owners)
	owners = login(t, s, s.Config)
	late.Start("-speed", "4")
	c.Start("-speed", "2")
	awaitAnswers(s, "the new key", s.Config, everyone...)
	awaitAnswers(s, "the old key", oldKey)
	for _, n := range []*scenario.Native{late, c} {
		wantContains(t, n.Name+"'s boot disk", readFile(t, n.Path(paths.Known)), "on-call")
	}

	s.Say("an image of the old key stays out, one of the new key joins, and a member may be flashed with it")
	oldCard.Start(fast...)
	newCard := s.Native("new-card", config.RoleAgent)
	newCard.Start()
	agent.PowerCut()
	agent.Reflash()
	agent.Start("-speed", "4")
	s.AwaitJoined(newCard.Addr)
	s.AwaitJoined(agent.Addr)
	awaitAnswers(s, "the old key", oldKey, "old-card")
	if strings.Contains(s.MustKubectl("get", "nodes", "-o", "name"), "old-card") {
		t.Error("the old image has joined")
	}
	oldCard.PowerCut()
	newCard.PowerCut()

	s.Say("the key is lost, and root on a server installs another")
	lost := copyProject(t, s, project.KeyFile)
	s.Must(os.Remove(filepath.Join(dir, project.KeyFile)))
	if _, err := agent.Firstboot("replace-key"); err == nil {
		t.Error("an agent has replaced the key")
	}
	printed, err := b.Firstboot("replace-key")
	s.Must(err)
	s.Must(os.WriteFile(filepath.Join(dir, "new.key"), []byte(printed), 0o600))
	mustCLI(s, "key", "use", filepath.Join(dir, "new.key"))
	awaitAnswers(s, "the third key", s.Config, everyone...)
	awaitAnswers(s, "the lost key", lost)
	s.Await("the lost key's kubeconfig is refused", func() error {
		if owners() == nil {
			return errors.New("it works")
		}
		return nil
	})
	wantForbidden(t, "the lost key", owners)

	token := func(n *scenario.Native) string {
		return k3s.Password(strings.TrimSpace(readFile(t, n.Path("/var/lib/rancher/k3s/server/token"))))
	}
	const seal = "/var/lib/rancher/k3s/server/db/etcd/standin-bootstrap.json"
	before, sealedBefore := token(a), readFile(t, a.Path(seal))
	s.AwaitJoined(c.Addr) // one that is still starting takes the token later
	mustCLI(s, "token", "rotate", "--yes")
	after := token(a)
	if after == before || token(b) != after || token(c) != after ||
		strings.Contains(a.Process.Log()+b.Process.Log(), after) {
		t.Fatal("the servers do not share a new token, or have logged it")
	}
	a.AwaitEtcd("a", "b", "c")

	s.Say("a first server that has missed a rotation repairs itself, and the rotation does not go on without a quorum")
	a.PowerCut()
	wantRefusal(t, s, "would lose its quorum", "token", "rotate", "--yes")
	// Its etcd is as if it had not caught up, so that neither token starts it unless another server confirms it.
	a.Put(seal, sealedBefore)
	a.Put("/etc/rancher/k3s/prole-token", "stale")
	a.Put("/var/lib/rancher/k3s/server/token", "stale")
	member := paths.NodeDir + "/member.json"
	a.Put(member, strings.Replace(readFile(t, a.Path(member)), `"rotations": 1`, `"rotations": 0`, 1))
	a.Start("-speed", "2")
	s.AwaitJoined(a.Addr)
	if token(c) != token(a) {
		t.Error("it runs with the old token")
	}
}
