//go:build linux && e2e

package e2e

import (
	"os"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

// The first release knows none of these keys, so the program that it is given plans the revision again.
func TestHostsSettingsReachOldAndInstalledMachines(t *testing.T) {
	s := newScene(t, named("first"))
	first := s.Native("first", config.RoleInit).ProvisionFirstRelease()
	first.Put("/proc/sys/vm/swappiness", "60")
	first.Start("installed")
	s.AwaitJoined(first.Addr)

	s.Configure(`
boards: {x86: {files: [{path: /etc/board, content: x86}], host: {sysctl: {vm.swappiness: 1}}}}
nodes:
  - {match: first, name: first, files: [{path: /etc/own, content: first}], host: {sysctl: {vm.swappiness: 2}}}
  - {match: owned, files: [{path: /etc/own, content: owned}]}`)
	owned := s.Native("owned", config.RoleAuto).Unmanage()
	owned.Put("/proc/sys/vm/swappiness", "60")
	_, err := owned.Firstboot("install", makeBundle(s))
	s.Must(err)
	owned.Start(fast...)
	s.AwaitJoined(owned.Addr)
	s.NodeBinary = s.Binary(scenario.LabNode, "amd64")
	mustCLI(s, "apply", "first", "--yes")
	mustCLI(s, "apply", "owned", "--dry-run")
	store := state.At(owned.Path("/")).Revisions()
	own, others := revision.Sum([]byte("owned")), revision.Sum([]byte("first"))
	if lacks := store.Lacks(own, others); len(lacks) != 1 || lacks[0] != others {
		t.Errorf("want the agent to be sent its own file and not the server's, and it lacks %q", lacks)
	}

	for n, want := range map[*scenario.Native]string{first: "x86 first 2", owned: "x86 owned 1"} {
		var got []string
		for _, file := range []string{"/etc/board", "/etc/own", "/proc/sys/vm/swappiness"} {
			text, _ := os.ReadFile(n.Path(file))
			got = append(got, strings.TrimSpace(string(text)))
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%s has %q, want %s", n.Name, got, want)
		}
	}
}

func TestHostsFilesStayWithTheirNode(t *testing.T) {
	configure := func(text string, owner string) string {
		files := map[string]string{owner: ", files: [{path: /etc/own, content: " + text + "}]"}
		return lean + "\nboards: {rpi5: {files: [{path: /etc/board, content: hunter2-board}]}}\nnodes: [" +
			"{match: server, name: server}, {match: former, name: former" + files["former"] + "}, " +
			"{match: later" + files["later"] + "}]"
	}
	s := newScene(t, configure("", ""))
	server := s.Native("server", config.RoleInit).Provision()
	one, two := s.Native("former", config.RoleAgent).Provision(), s.Native("later", config.RoleAgent).Provision()
	for _, n := range []*scenario.Native{server, one, two} {
		n.Start("-speed", "3")
		s.AwaitJoined(n.Addr)
	}
	wantNone := func(n *scenario.Native, text string) {
		t.Helper()
		if found := holding(n, text); found != nil {
			t.Errorf("%s has %s in %q", n.Name, text, found)
		}
	}

	s.Configure(configure("hunter2-own", "former"))
	mustCLI(s, "apply", "--yes")
	wantNone(two, "hunter2")
	wantNone(one, "hunter2-board")

	s.Say("the file moves to a node that is off")
	two.PowerCut()
	s.Configure(configure("hunter2-own", "later"))
	mustCLI(s, "apply", "--yes")
	wantNone(one, "hunter2")
	two.Start("-speed", "3")
	awaitRevision(s, two, 2)
	wantContains(t, "its new owner", readFile(t, two.Path("/etc/own")), "hunter2-own")

	s.Say("its former owner asks for it, and says that it is the other machine")
	ask := func(path, request string) string {
		answer, err := post(one.DialContext, memberCredential(s, one), server.Addr, path, request)
		s.Must(err)
		return answer
	}
	ask("/v1/check-in", `{"match": "later", "ids": ["later"]}`)
	answer := ask("/v1/apply/fetch", toJSON(t, protocol.File{Digest: revision.Sum([]byte("hunter2-own"))}))
	wantContains(t, "the answer", answer, "not this node's to have")

	s.Say("the file is dropped")
	s.Configure(configure("", ""))
	mustCLI(s, "apply", "--yes")
	wantNone(two, "hunter2")
}
