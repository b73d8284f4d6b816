//go:build linux && e2e

package e2e

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/terminal"
	"github.com/prole-image/prole-image/internal/shared/config"
)

func TestOperateStatusWithoutMulticast(t *testing.T) {
	s := newScene(t, "")
	me := newLaptop(t, s)
	watch := me.terminal("status", "--watch")
	watch.Await("No machine of this cluster key answers.")
	server, agent := startServer(s), s.Native("agent-in-the-attic", config.RoleAgent)
	agent.Start()
	t.Logf("the screen:\n%s", watch.Await("2 joined. Ctrl-C ends."))
	wantOneTable := func(screen string, rows ...string) {
		t.Helper()
		// Notices stand above the table.
		_, table, _ := strings.Cut(screen, "NAME")
		lines := strings.Split(table, "\n")
		if strings.Count(screen, "NAME") != 1 || strings.Contains(screen, "No machine") || len(lines) <= len(rows) {
			t.Fatalf("the screen is not one table:\n%s", screen)
		}
		for i, want := range rows {
			fields := strings.Fields(lines[i+1])
			if len(fields) < 6 || fields[0]+" "+strings.TrimSuffix(fields[5], ",") != want {
				t.Errorf("row %d is not %q:\n%s", i+1, want, screen)
			}
		}
	}
	// The watch remembers the members from a server's list, which may come a round later.
	for end := time.Now().Add(s.Timeout); time.Now().Before(end); time.Sleep(time.Second) {
		screen := watch.Screen()
		if strings.Contains(screen, "2 joined.") && !strings.Contains(screen, "No server lists") {
			break
		}
	}
	wantOneTable(watch.Screen(), agent.Name+" joined", "server joined")

	s.Say("one address finds all")
	s.LAN.DropMulticast()
	peer := "--peer=" + server.Addr.String()
	if r := me.report(); r.Joined != 2 {
		t.Errorf("with the addresses that it remembers: %+v", r)
	}
	s.Must(os.RemoveAll(me.path(".cache")))
	wantContains(t, "status with no peer", me.run(1, "status"), "--peer")
	if r := me.report(peer); r.Joined != 2 || len(r.Silent) != 0 || r.NoRoster {
		t.Errorf("with one peer: %+v", r)
	}
	wantContains(t, "logs by name", me.run(0, "logs", agent.Name, peer, "-n", "100000"), "joined")
	if got := me.run(0, "logs", agent.Addr.String(), "-n", "2"); strings.Count(got, "\n") != 2 {
		t.Errorf("two lines of logs by address:\n%s", got)
	}

	s.Say("a member goes silent")
	follow := me.follow(agent.Name, peer)
	agent.PowerCut()
	if follow.Wait(s.Timeout) == nil {
		t.Error("a log that is cut off ends as if it were whole")
	}
	wantContains(t, "a log that is cut off", follow.Log(), "error: read the journal", "next: ")
	if r := me.report(peer); len(r.Machines) != 1 || len(r.Silent) != 1 || r.Silent[0].Address != agent.Addr.String() {
		t.Errorf("with the agent off: %+v", r)
	}
	wantContains(t, "its logs", me.run(1, "logs", agent.Name, peer), "is a member of the cluster, but does not answer")
	wantContains(t, "a wait in vain", me.run(1, "status", peer, "--wait", "2", "--timeout", "15s"), "silent",
		"1 of 2 machines have joined")

	s.Say("the watch remembers the members, when multicast and then the server have gone")
	wantOneTable(watch.Await("1 joined."), agent.Name+" silent", "server joined")
	server.PowerCut()
	watch.Await("server: silent")
	watch.Type(terminal.CtrlC)
	if watch.Wait() != 0 {
		t.Error("Ctrl-C ends the watch with a failure")
	}
	t.Logf("the screen after Ctrl-C:\n%s", watch.Screen())
	wantOneTable(watch.Screen(), agent.Name+" silent", "server silent")
}
