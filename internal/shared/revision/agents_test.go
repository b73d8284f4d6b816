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

func TestARevisionOfTheFirstReleaseHasNoFormForAgents(t *testing.T) {
	s := Store(t.TempDir())
	old := put(t, s, must(Revision{Content: Content{Config: []byte(withSecrets)}}.Sign(owner)))
	if d, err := s.ForAgents(old); err == nil {
		t.Errorf("an agent would be given %s", d)
	}
}

func TestPruneKeepsOnlyWhatIsNeeded(t *testing.T) {
	s := Store(t.TempDir())
	sign := func(number int, file Digest) Digest {
		return put(t, s, must(Revision{Number: number, Content: Content{Files: []Digest{file}}}.Sign(owner)))
	}
	dropped, kept := put(t, s, []byte("dropped")), put(t, s, []byte("kept"))
	former, applied := sign(1, dropped), sign(2, kept)
	arriving := must(os.CreateTemp(string(s), ".upload"))
	defer arriving.Close()
	if err := s.Prune(func(_ Digest, r Revision) ([]Digest, bool) { return r.Files, r.Number == 2 }); err != nil {
		t.Fatal(err)
	}
	if gone := s.Lacks(former, dropped, applied, kept); !slices.Equal(gone, []Digest{former, dropped}) {
		t.Errorf("it has deleted %q", gone)
	}
	must(os.Stat(arriving.Name()))
}

func TestAnAgentMayHaveOnlyItsOwnFiles(t *testing.T) {
	const entries = `
files: [{path: /a, source: all}]
boards: {x86: {files: [{path: /b, source: board}]}}
nodes:
  - {name: b, files: [{path: /c, source: named}, {path: /d, source: all}]}
  - {match: serial, files: [{path: /c, source: matched}]}
`
	files := []Digest{"all", "board", "named", "all", "matched", "servers"}
	for _, c := range []Content{
		{Files: files[:5], Config: []byte(entries)},
		{Files: files, Config: []byte(entries + "  - {name: a, role: server, files: [{path: /c, source: servers}]}")},
	} {
		s := Store(t.TempDir())
		_, agents, err := Revision{Content: c}.SignByRole(owner)
		if err != nil {
			t.Fatal(err)
		}
		r := must(s.Read(put(t, s, agents)))
		for who, want := range map[[2]string][]Digest{
			{"a", "other"}: {"all", "board"}, {"b", ""}: {"all", "board", "named"},
			{"c", "serial"}: {"all", "board", "matched"},
		} {
			got := slices.DeleteFunc([]Digest{"all", "board", "named", "matched", "servers"},
				func(d Digest) bool { return r.Permits(d, who[0], who[1:]) != nil })
			if !slices.Equal(got, want) {
				t.Errorf("%s may have %q, want %q", who, got, want)
			}
		}
	}
}
