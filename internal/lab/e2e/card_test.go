//go:build linux && e2e

package e2e

import (
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func awaitJoinedWith(s *scenario.Scene, n *scenario.Native, warning reason.Code) {
	s.T.Helper()
	s.AwaitStatus(n.Addr, "has joined, and warns of "+string(warning), func(m protocol.Status) bool {
		return m.State == protocol.StateJoined && warns(m, warning)
	})
}

func TestStorageMembersRunOnReadOnlyCards(t *testing.T) {
	s := newScene(t, "k3s: {server: {disable-scheduler: true}}")
	server, agent := startServer(s), s.Native("agent", config.RoleAgent)
	agent.Start()
	s.AwaitJoined(agent.Addr)
	server.PowerCut()
	agent.PowerCut()

	s.Say("the server's card has worn out, and the agent's new one was dead on arrival")
	server.StartReadOnly()
	agent.Reflash()
	agent.StartReadOnly()
	awaitJoinedWith(s, server, reason.BootDiskUnwritable)
	awaitJoinedWith(s, agent, reason.BootDiskUnwritable)

	s.Say("a revocation, which no card can take, holds and stops nobody")
	mustCLI(s, "operator", "add", "guest", "-o", s.Lab.Dir()+"/guest.pem")
	mustCLI(s, "revoke", "guest", "--yes")
	server.PowerCut()
	server.StartReadOnly()
	awaitJoinedWith(s, server, reason.BootDiskUnwritable)
}
