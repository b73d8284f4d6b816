//go:build linux && e2e

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/formats"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// This release's programs take over a recorded project, card, backup and data disk, and answer a recorded card.
func TestDay2RevivesRecordedClusters(t *testing.T) {
	t.Parallel()
	recordings, _ := filepath.Glob("../formats/testdata/*")
	if recordings == nil {
		t.Fatal("there is no recording")
	}
	for _, recording := range recordings {
		t.Run(filepath.Base(recording), func(t *testing.T) { revive(t, recording) })
	}
}

func revive(t *testing.T, recording string) {
	s := newScene(t, "")
	recording, err := filepath.Abs(recording)
	s.Must(err)
	project, wire := filepath.Dir(s.Config), s.Lab.Dir()
	s.Must(formats.Unpack(recording, "project", project))
	s.Must(formats.Unpack(recording, "wire", wire))
	fresh, agent := s.Native("fresh", config.RoleAuto), s.Native("agent", config.RoleAgent)
	s.Must(formats.Unpack(recording, "card", fresh.Path("/")))
	s.Must(formats.Unpack(recording, "agent", agent.Path("/")))
	if filepath.Base(recording) == "v1" {
		// Its datastore is what that release's stand-in had in place of SQLite, which only that one can read.
		programs, err := lab.FirstRelease()
		s.Must(err)
		standin := []byte(readFile(t, filepath.Join(programs, "standin")))
		s.Must(os.WriteFile(fresh.Path(paths.K3sBinary), standin, 0o755))
		s.Must(os.WriteFile(agent.Path(paths.K3sBinary), standin, 0o755))
	}
	agent.Start("-speed", "3")
	s.AwaitStatus(agent.Addr, "answers", func(protocol.Status) bool { return true })
	fresh.Start("-speed", "2")
	s.AwaitBlocked(fresh.Addr, reason.NoServer)

	mustCLI(s, "restore", filepath.Join(recording, formats.Backup), "fresh",
		"--yes", "--identity", filepath.Join(project, "backup.key"))
	s.UseNative(fresh)
	s.AwaitKubectl("the ConfigMap is back", "kept", "get", "configmap/recorded", "-o", "jsonpath={.data.a}")
	s.AwaitJoined(agent.Addr)

	card, err := trust.ParseCredential([]byte(readFile(t, fresh.Path(paths.Credential))))
	s.Must(err)
	hello, err := formats.Post(s.Laptop, card, fresh.Addr, "/v1/hello", []byte("{}"))
	s.Must(err)
	grant, err := formats.Post(s.Laptop, card, fresh.Addr, "/v1/enrol",
		[]byte(readFile(t, filepath.Join(wire, "enrolment.json"))))
	s.Must(err)
	for name, now := range map[string][]byte{
		"hello.json": hello, "grant.json": grant, "status.json": []byte(output(s, "status", "--json")),
	} {
		old, err := os.ReadFile(filepath.Join(wire, name))
		s.Must(err)
		lost, err := formats.Lost(old, now, false)
		s.Must(err)
		if lost != nil {
			t.Errorf("%s has lost %q:\n%s", name, lost, now)
		}
	}
}
