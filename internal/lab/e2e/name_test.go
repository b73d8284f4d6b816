//go:build linux && e2e

package e2e

import (
	"fmt"
	"slices"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// awaitOneOfTwo returns the one of two machines that has joined, and the other, which is blocked by code.
func awaitOneOfTwo(s *scenario.Scene, name string, code reason.Code) (joined, blocked protocol.Status) {
	s.Await("one "+name+" has joined, and the other is blocked", func() error {
		all, err := s.Machines()
		joined, blocked = protocol.Status{}, protocol.Status{}
		for _, m := range all {
			if m.Name == name && m.State == protocol.StateJoined {
				joined = m
			} else if m.Name == name && m.State == protocol.StateBlocked && m.Reason.Code == code {
				blocked = m
			}
		}
		if err == nil && (joined.Name == "" || blocked.Name == "") {
			err = fmt.Errorf("the machines are %v", all)
		}
		return err
	})
	return joined, blocked
}

func TestHostsFlashedNames(t *testing.T) {
	s := newScene(t, `nodes:
  - {name: pi2, labels: {shelf: top}}
  - {name: pi3, labels: {shelf: low}}
  - {match: listed, name: attic}
`)
	start := func(n *scenario.Native, name string) *scenario.Native {
		n.Reflash()
		n.Provision().Put(paths.Name, name)
		// A machine that no entry matches by its serial number waits for network hardware.
		n.Put("/sys/class/net/eth0/type", "1")
		n.Put("/sys/class/net/eth0/device", "")
		n.Start()
		return n
	}
	wantShelves := func(want string) {
		s.AwaitKubectl("each node has its entry's label", want, "get", "nodes", "-o",
			`jsonpath={range .items[*]}{.metadata.name}={.metadata.labels.shelf},{end}`)
	}

	s.Say("two machines of one name, either of which could be the first server")
	server, other := s.Native("left", config.RoleAuto), s.Native("right", config.RoleAuto)
	start(server, "pi1")
	start(other, "pi1")
	listed := start(s.Native("listed", config.RoleAgent), "pi4")
	joined, _ := awaitOneOfTwo(s, "pi1", reason.NameTaken)
	if joined.Address != server.Addr.String() {
		server, other = other, server
	}
	s.UseNative(server)
	wantContains(t, "the conflict", s.AwaitBlocked(listed.Addr, reason.NameConflict).Reason.Message, "pi4", "attic")
	status := output(s, "status")
	s.Say("status:\n%s", status)
	wantContains(t, "status", status, "flash --name")

	s.Say("the next step that it names lets the second join")
	other.PowerCut()
	key := s.AwaitJoined(start(other, "pi3").Addr).Key
	wantShelves("pi1=,pi3=low,")

	for _, name := range []string{"pi3", "", "pi2"} {
		s.Say("the member pi3 is flashed as %q", name)
		other.PowerCut()
		m := s.AwaitJoined(start(other, name).Addr)
		kept := slices.ContainsFunc(m.Warnings, func(p protocol.Problem) bool { return p.Code == reason.NameKept })
		if m.Name != "pi3" || m.Key != key || kept != (name == "pi2") {
			t.Errorf("flashed as %q, its status is:\n%s", name, m)
		}
		wantContains(t, "k3s's config", readFile(t, other.Path("/etc/rancher/k3s/config.yaml")), "shelf=low")
	}

	s.Say("apply changes the label of the entry's machine alone")
	listed.PowerCut()
	s.Configure("nodes: [{name: pi2, labels: {shelf: top}}, {name: pi3, labels: {shelf: middle}}]\n")
	output(s, "apply", "--yes")
	wantShelves("pi1=,pi3=middle,")
}
