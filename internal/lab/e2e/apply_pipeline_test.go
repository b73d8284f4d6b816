//go:build linux && e2e

package e2e

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/debs"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// dryRun wants an exit status, and returns the JSON on one line.
func dryRun(t *testing.T, s *scenario.Scene, want int) string {
	t.Helper()
	out, err := s.CLI("apply", "--dry-run", "--json", "--exit-code")
	got := 0
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		got = exit.ExitCode()
	}
	if got != want || !json.Valid([]byte(out)) {
		t.Fatalf("apply --dry-run exits with %d, want %d, and prints:\n%s\n%v", got, want, out, err)
	}
	return strings.Join(strings.Fields(out), " ")
}

// The real apt and dpkg work on each node's directory.
func TestDay2ApplyTellsAPipelineTheTruth(t *testing.T) {
	base := func(k3s string) string {
		return "k3s: {server: {disable-scheduler: true}" + k3s + "}" + named("alpha", "bravo")
	}
	s := newScene(t, base(""))
	a, b := s.Native("alpha", config.RoleInit).Provision(), s.Native("bravo", config.RoleAgent).Provision()
	mirror := &debs.Mirror{Dir: s.Lab.Dir()}
	s.Must(mirror.Publish(debs.Package{Name: "tool", Version: "1", Files: map[string]string{"usr/bin/tool": ""}}))
	for _, n := range []*scenario.Native{a, b} {
		s.Must(debs.Init(n.Path("/"), mirror))
		n.Start("-speed", "3")
		s.AwaitJoined(n.Addr)
	}
	wantContains(t, "fresh nodes", dryRun(t, s, 0),
		`{ "changes": false, "nodes": [ { "name": "alpha", "answers": true, `+
			`"changes": false, "files": [], "cluster": [], "restarts": [], "reboot": false, "irreversible": [], `+
			`"unapplied": [], "failures": [], "warnings": [] }, { "name": "bravo"`)

	s.Configure(base("") + `registries: {configs: {r.invalid: {auth: {username: me, password: hunter2}}}}
files: [{path: /etc/token, content: hunter2}]`)
	out := dryRun(t, s, 3)
	wantContains(t, "the changes", out, `{ "changes": true`, `{ "path": "/etc/token", "what": "add" }`,
		"password: (secret 1)", `"restarts": [ "k3s" ]`)
	if strings.Contains(out, "hunter2") {
		t.Errorf("a secret is in the JSON: %s", out)
	}

	s.Say("a package that does not install fails the run at the first node, which undoes the rest")
	const motd = "files: [{path: /etc/motd, content: hello}]\n"
	s.Configure(base("") + motd + "packages: [tool, no-such-package]")
	_, err := s.CLI("apply", "--yes")
	if err == nil {
		t.Fatal("apply has succeeded")
	}
	wantContains(t, "the error", err.Error(), "stopped at alpha, after 0 of 2: it has undone the change",
		"no-such-package")
	if _, err := os.Stat(a.Path("/etc/motd")); err == nil {
		t.Error("alpha has kept a file of the change")
	}
	s.AwaitJoined(a.Addr)
	s.Configure(base("") + motd + "packages: [tool]")
	output(s, "apply", "--yes")
	if _, err := os.Stat(b.Path("/usr/bin/tool")); err != nil {
		t.Errorf("apply has ended before the package is there: %v", err)
	}
	dryRun(t, s, 0)

	s.Say("what apply does not change")
	s.Must(os.WriteFile(filepath.Join(filepath.Dir(s.Config), "mine.tar"), []byte("images"), 0o644))
	a.Put(paths.StagedImages+"/mine.tar", "images")
	s.Configure(base(", version: v1.99.0+k3s1, images: [mine.tar]") + motd + "packages: [tool]")
	wantContains(t, "the JSON", dryRun(t, s, 0), `"unapplied": [ { "setting": "k3s.version", "message": "the node runs`)
	out = output(s, "apply", "--yes")
	wantInOrder(t, "the text", out, "alpha:\n  does not change k3s.version", "prole-image upgrade v1.99.0+k3s1",
		"bravo:\n", "does not change k3s.images: the node lacks mine.tar", "still differ in k3s.images, k3s.version")
	if strings.Count(out, "mine.tar") != 1 {
		t.Errorf("alpha has the archive:\n%s", out)
	}

	s.Say("a node that does not answer, and then cannot install what it has missed")
	b.PowerCut()
	wantContains(t, "the JSON", dryRun(t, s, 1), `{ "name": "bravo", "answers": false }`)
	s.Must(mirror.Publish(debs.Package{Name: "other", Version: "1"}))
	s.Configure(base("") + motd + "packages: [tool, other]")
	output(s, "apply", "--yes")
	s.Must(os.Remove(mirror.Dir + "/other_1.deb"))
	b.Start("-speed", "3")
	awaitRevision(s, b, 4)
	awaitWarning(s, b, reason.PackagesFailed)
	wantContains(t, "the JSON", dryRun(t, s, 1), `"failures": [ { "code": "packages-failed"`)
	s.Configure(base("") + "packages: [tool, other]")
	wantRefusal(t, s, "bravo: The extra packages could not be installed yet", "apply", "--yes")
	if _, err := os.Stat(b.Path("/etc/motd")); err == nil {
		t.Error("an earlier failure has kept a change from bravo")
	}
}
