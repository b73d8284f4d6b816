//go:build linux

package formats_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lab/formats"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/provision/record"
	"github.com/prole-image/prole-image/internal/shared/backup"
	"github.com/prole-image/prole-image/internal/shared/backup/seal"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// recording is a directory of testdata, with the test that reads it.
type recording struct {
	*testing.T
	dir string
}

func everyRecording(t *testing.T, test func(recording)) {
	dirs, _ := filepath.Glob("testdata/*")
	if dirs == nil {
		t.Fatal("there is no recording")
	}
	for _, dir := range dirs {
		t.Run(filepath.Base(dir), func(t *testing.T) { test(recording{t, dir}) })
	}
}

func (r recording) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r recording) unpack(part string) string {
	dir := filepath.Join(r.TempDir(), part)
	r.must(formats.Unpack(r.dir, part, dir))
	return dir
}

func (r recording) read(elem ...string) []byte {
	data, err := os.ReadFile(filepath.Join(elem...))
	r.must(err)
	return data
}

func (r recording) credential(root string) *trust.Credential {
	cred, err := trust.ParseCredential(r.read(root, paths.Credential))
	r.must(err)
	return cred
}

// wantKept compares two documents in YAML, which JSON is too.
func (r recording) wantKept(what string, old, now []byte) {
	r.Helper()
	asJSON := func(text []byte) []byte {
		var doc any
		r.must(yaml.Unmarshal(text, &doc))
		text, err := json.Marshal(doc)
		r.must(err)
		return text
	}
	lost, err := formats.Lost(asJSON(old), asJSON(now), true)
	r.must(err)
	if lost != nil {
		r.Errorf("%s has lost %q", what, lost)
	}
}

// decodeWhole decodes a JSON file into a T that holds all of it.
func decodeWhole[T any](r recording, elem ...string) (value T) {
	r.Helper()
	old := r.read(elem...)
	r.must(json.Unmarshal(old, &value))
	now, err := json.Marshal(value)
	r.must(err)
	r.wantKept(elem[len(elem)-1], old, now)
	return value
}

func TestProjectOpensAndGivesTheSameImageCredentials(t *testing.T) {
	everyRecording(t, func(r recording) {
		dir := r.unpack("project")
		p, err := project.Open(filepath.Join(dir, project.DefaultConfig))
		r.must(err)
		agent := p.Config.Nodes[2]
		if p.Config.Drain.Timeout.Minutes() != 2 || agent.Labels["disk"] != "hdd" || len(agent.Taints) != 1 ||
			len(p.Config.Registries.Mirrors) != 1 ||
			!slices.Equal(p.Config.K3s.Server["disable"].Items, []string{"traefik"}) {
			r.Errorf("the config reads as %+v", p.Config)
		}
		now, err := yaml.Marshal(p.Lock)
		r.must(err)
		r.wantKept("the lock", r.read(p.Lock.Path()), now)
		cred, err := p.Key.ImageCredential(config.RoleAuto, p.Lock.Generation)
		r.must(err)
		if string(cred.PEM()) != string(r.read(r.unpack("card"), paths.Credential)) {
			r.Error("the key gives another image credential")
		}
	})
}

func TestBootDisksOpen(t *testing.T) {
	everyRecording(t, func(r recording) {
		for _, part := range []string{"card", "server", "agent"} {
			root := r.unpack(part)
			m, err := manifest.Parse(r.read(root, paths.Manifest))
			r.must(err)
			now, err := m.Marshal()
			r.must(err)
			r.wantKept(part+"'s manifest", r.read(root, paths.Manifest), now)
			decodeWhole[manifest.Known](r, root, paths.Known)
			decodeWhole[record.Record](r, root, record.Path)
			built, err := record.Read(livefs.Tree(root))
			r.must(err)
			if !slices.Contains(built.Paths(), paths.Manifest) {
				r.Errorf("%s's record has %q", part, built.Paths())
			}
		}
	})
}

func TestDataDisksOpen(t *testing.T) {
	everyRecording(t, func(r recording) {
		for _, role := range []config.Role{config.RoleServer, config.RoleAgent} {
			root := r.unpack(string(role))
			store, old := state.At(root), r.read(root, paths.NodeDir, "member.json")
			member, cred, err := store.Load(r.credential(root))
			r.must(err)
			if cred.Name != string(role) || cred.Role != role || store.Time().IsZero() {
				r.Errorf("the %s reads as %+v, with the time %v", role, cred.Holder, store.Time())
			}
			r.must(store.Save(*member))
			r.wantKept(string(role), old, r.read(root, paths.NodeDir, "member.json"))
			if role == config.RoleAgent {
				continue
			}
			applied, _, err := store.Revisions().Verify(member.Applied.Digest, cred)
			r.must(err)
			cfg, err := applied.Config.Open(func(source string) string { return source })
			r.must(err)
			if cfg.Nodes[2].Labels["disk"] != "ssd" {
				r.Errorf("the applied config has the nodes %+v", cfg.Nodes)
			}
		}
	})
}

func TestBackupOpens(t *testing.T) {
	everyRecording(t, func(r recording) {
		key, err := seal.ReadKey(filepath.Join(r.unpack("project"), "backup.key"))
		r.must(err)
		plain, err := key.Open(filepath.Join(r.dir, formats.Backup))
		r.must(err)
		defer plain.Close()
		header, identity, err := backup.Read(plain, "")
		r.must(err)
		hello := decodeWhole[protocol.Hello](r, r.unpack("wire"), "hello.json")
		if identity.ID() != hello.ClusterID || header.Node != "server" || header.AgentToken == "" ||
			header.Settings.K3s["disable"].Items == nil {
			r.Errorf("it is of cluster %s, from %s, with %+v", identity.ID(), header.Node, header.Settings)
		}
	})
}

func TestEnrolmentAndStatusAreUnderstood(t *testing.T) {
	everyRecording(t, func(r recording) {
		wire := r.unpack("wire")
		hello := decodeWhole[protocol.Hello](r, wire, "hello.json")
		request := decodeWhole[protocol.Enrolment](r, wire, "enrolment.json")
		_, err := trust.ParseRequest(request.CSR, hello.ClusterID)
		r.must(err)
		key, err := trust.ParseKey(r.read(wire, "node.key"))
		r.must(err)
		node, err := r.credential(r.unpack("card")).Adopt(key, decodeWhole[protocol.Grant](r, wire, "grant.json").Chain)
		r.must(err)
		if node.Name != request.Name || node.ClusterID != hello.ClusterID {
			r.Errorf("the grant makes it %+v", node.Holder)
		}
		decodeWhole[operator.Report](r, wire, "status.json")
	})
}

func TestLost(t *testing.T) {
	const old = `{"a": 1, "b": {"c": "x", "d": [true]}, "e": "y"}`
	const now = `{"a": "1", "b": {"d": [true, false]}, "e": "z", "new": 1}`
	for exact, want := range map[bool][]string{false: {".a", ".b.c"}, true: {".a", ".b.c", ".b.d", ".e"}} {
		if got, err := formats.Lost([]byte(old), []byte(now), exact); err != nil || !slices.Equal(got, want) {
			t.Errorf("with exact %t: %q, %v", exact, got, err)
		}
	}
}
