package revision

import (
	"bytes"
	"os"
	"slices"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/trust"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

const (
	shared      = "k3s: {server: {cluster-cidr: 10.52.0.0/16}, agent: {kubelet-arg: [v=2]}}\n"
	withSecrets = `k3s: {server: {cluster-cidr: 10.52.0.0/16, etcd-s3-secret-key: hunter2}, agent: {kubelet-arg: [v=2]}}
nodes: [{match: pi, labels: {disk: ssd}, k3s: {server: {kube-apiserver-arg+: [oidc=hunter2]}}}]`
)

var owner = must(must(trust.NewClusterKey()).OperatorCredential())

func put(t *testing.T, s Store, data []byte) Digest {
	t.Helper()
	if err := s.Put(Sum(data), bytes.NewReader(data)); err != nil {
		t.Fatal(err)
	}
	return Sum(data)
}

func TestAgentsGetARevisionWithoutServersSettings(t *testing.T) {
	s := Store(t.TempDir())
	r := Revision{Number: 3, Content: Content{Config: []byte(withSecrets), Addons: "a"}}
	servers, agents, err := r.SignByRole(owner)
	if err != nil {
		t.Fatal(err)
	}
	whole, part := must(s.Read(put(t, s, servers))), must(s.Read(put(t, s, agents)))
	if bytes.Contains(part.Config, []byte("hunter2")) || part.Addons != "" || part.Number != 3 ||
		string(whole.Config) != withSecrets {
		t.Errorf("agents get %s and the add-ons %q; servers get %s", part.Config, part.Addons, whole.Config)
	}
	for _, kept := range []string{"10.52.0.0/16", "v=2", "disk: ssd"} {
		if !bytes.Contains(part.Config, []byte(kept)) {
			t.Errorf("agents lack %s", kept)
		}
	}
	if must(s.ForAgents(Sum(servers))) != Sum(agents) || !slices.Contains(whole.Needs("", true), Sum(agents)) {
		t.Error("a server cannot pass the agents' revision on")
	}

	servers, agents, _ = Revision{Content: Content{Config: []byte(shared)}}.SignByRole(owner)
	if !bytes.Equal(servers, agents) || must(s.ForAgents(put(t, s, servers))) != Sum(servers) {
		t.Error("a config with nothing for servers alone has two revisions")
	}
}

func TestARevisionOfTheFirstReleaseLeavesAnAgent(t *testing.T) {
	s := Store(t.TempDir())
	sign := func(number int, text string, addons Digest) Digest {
		return put(t, s,
			must(Revision{Number: number, Content: Content{Config: []byte(text), Addons: addons}}.Sign(owner)))
	}
	addons, program := put(t, s, []byte("add-ons")), put(t, s, []byte("a program"))
	old, applied, harmless := sign(1, withSecrets, addons), sign(2, withSecrets, ""), sign(3, shared, "")
	if d, err := s.ForAgents(old); err == nil {
		t.Errorf("an agent would be given %s", d)
	}
	if err := s.DropServers(applied); err != nil {
		t.Fatal(err)
	}
	if left := must(os.ReadDir(string(s))); len(left) != 3 || len(s.Lacks(applied, harmless, program)) > 0 {
		t.Errorf("the store has %v", left)
	}
}

func TestAgentsCannotFetchAServersOwnFile(t *testing.T) {
	s := Store(t.TempDir())
	r := Revision{Content: Content{Files: []Digest{"all", "servers", "agents"}, Config: []byte(`
files: [{path: /a, source: all}]
nodes: [{name: a, role: server, files: [{path: /b, source: servers}]}, {name: b, files: [{path: /b, source: agents}]}]
`)}}
	_, agents, err := r.SignByRole(owner)
	if got := must(s.Read(put(t, s, agents))).Files; err != nil || !slices.Equal(got, []Digest{"all", "agents"}) {
		t.Errorf("agents may have %q: %v", got, err)
	}
}
