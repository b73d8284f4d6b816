//go:build linux && e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/debs"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// The real apt and dpkg work on each node's directory.
func TestUpkeepUpdatesPackages(t *testing.T) {
	s := newScene(t, "")
	s.Timeout = 3 * time.Minute
	server, agent := startServer(s), s.Native("agent", config.RoleAgent)
	mirror := &debs.Mirror{Dir: s.Lab.Dir()}
	s.Must(mirror.Publish(debs.Package{Name: "tool", Version: "1"}))
	agent.Start(fast...)
	for _, n := range []*scenario.Native{server, agent} {
		s.Must(debs.Init(n.Path("/"), mirror))
		_, err := debs.Runner(n.Path("/"))(t.Context(), "dpkg", "--install", mirror.Dir+"/tool_1.deb")
		s.Must(err)
	}
	s.AwaitReady("agent")
	s.AwaitJoined(agent.Addr)
	want := func(text string, args ...string) {
		t.Helper()
		if got := output(s, append([]string{"update"}, args...)...); got != text {
			t.Errorf("update %q printed:\n%s\nwant:\n%s", args, got, text)
		}
	}
	awaitFinding := func(text string, present bool) {
		t.Helper()
		s.Await(fmt.Sprintf("health says %q: %t", text, present), func() error {
			if out, err := s.CLI("health"); strings.Contains(out, text) != present {
				return fmt.Errorf("it says %s (%w)", out, err)
			}
			return nil
		})
	}
	awaitFinding("has no lists", true)
	want("server: up to date\nagent: up to date")

	// The script runs outside the node's directory, which is in DPKG_ROOT.
	s.Must(mirror.Publish(debs.Package{Name: "tool", Version: "2", Files: map[string]string{
		"DEBIAN/postinst": "#!/bin/sh -e\ncd \"${DPKG_ROOT:?}\"\n[ ! -e asks ] || touch run/reboot-required\n",
	}}))
	agent.Put("/asks", "")
	want("server: would update 1 package\n  tool  1  2\nagent: would update 1 package\n  tool  1  2", "--dry-run")
	awaitFinding("OS packages have updates. There are 1", true)

	server.Put("/etc/apt/sources.list.d/gone.list", debs.Source("copy:"+mirror.Dir+"/gone"))
	out, err := s.CLI("update")
	wantInOrder(t, "the update", fmt.Sprint(out, err),
		"server: left unchanged: The node cannot fetch its updates.",
		"agent: updated 1 package, and rebooted as an update asks for it", "server cannot be updated")
	wantInOrder(t, "the agent's log", agent.Process.Log(), "installed updates", "drained", "booting again", "joined as")
	awaitFinding("cannot fetch its updates", true)

	s.Must(os.Remove(server.Path("/etc/apt/sources.list.d/gone.list")))
	want("server: updated 1 package\n  tool  1  2\nagent: up to date")
	if strings.Contains(server.Process.Log(), "booting again") {
		t.Error("the server has rebooted, though nothing asked for that")
	}
	awaitFinding("updates", false)

	s.Say("the owner's own dpkg and another package's mark")
	_, err = debs.Runner(agent.Path("/"))(t.Context(), "dpkg", "--install", mirror.Dir+"/tool_1.deb")
	s.Must(err)
	agent.Put("/run/reboot-required", "")
	awaitFinding("There are 1", true)
	awaitFinding("needs a reboot", true)
}
