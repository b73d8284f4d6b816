//go:build linux && e2e

package e2e

import (
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestClusterKeepsItsServersAddresses(t *testing.T) {
	s := newScene(t, leanServers)
	a, b, c := startServers(s)
	agent := s.Native("agent", config.RoleAgent)
	agent.Start("-speed", "3")
	s.AwaitJoined(agent.Addr)

	old, squatter := c.Addr, s.LAN.Host("squatter")
	ip := func(verb string) {
		_, err := squatter.Output("ip", "address", verb, old.String()+"/24", "dev", "eth0")
		s.Must(err)
	}
	c.PowerCut()
	c.Move(s.LAN.Nth(5))
	ip("add")
	c.Start()
	wantContains(t, "the reason", s.AwaitBlocked(c.Addr, reason.AddressChanged).Reason.Message,
		"Another machine has the old one")
	ip("delete")
	c.Addr = old
	s.AwaitJoined(old)
	awaitWarning(s, c, reason.AddressHeld)
	a.AwaitEtcd("a", "b", "c")

	// With no multicast and its own server gone, the agent finds another by memory.
	s.LAN.DropMulticast()
	url := fromJSON[state.Member](t, agent.Path(memberFile)).URL
	for _, n := range []*scenario.Native{a, b, c} {
		if strings.Contains(url, n.Addr.String()+":") {
			n.PowerCut()
		} else {
			s.UseNative(n)
		}
	}
	s.Await("the agent's Node is deleted", func() error {
		_, err := s.Kubectl("delete", "node", "agent", "--ignore-not-found")
		return err
	})
	awaitLog(s, agent, `enrolling again[\s\S]*joined as agent`)
}

func TestClusterRenewsCertificates(t *testing.T) {
	s := newScene(t, "")
	startServer(s)
	agent := s.Native("agent", config.RoleAgent)
	agent.Start()
	s.AwaitJoined(agent.Addr)
	if strings.Contains(agent.Process.Log(), "renewing") {
		t.Error("a new certificate was renewed")
	}
	agent.PowerCut()
	agent.Start("-ahead", "8300h") // some twenty days before the end of a year
	awaitLog(s, agent, `renewing k3s's certificates[\s\S]*starting k3s-agent[\s\S]*joined as agent`)
	if log := agent.Process.Log(); strings.Count(log, "renewing") != 1 || strings.Contains(log, "enrolling again") {
		t.Errorf("the renewal was more than one restart:\n%s", log)
	}
}
