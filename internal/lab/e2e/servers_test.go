//go:build linux && e2e

package e2e

import (
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// leanServers is a cluster of three in which no pod has to be placed.
const leanServers = "servers: 3\nk3s: {server: {disable-scheduler: true}}"

// startServers forms a cluster of a, b and c, and points kubectl at a.
func startServers(s *scenario.Scene) (a, b, c *scenario.Native) {
	s.T.Helper()
	a, b, c = s.Native("a", config.RoleInit), s.Native("b", config.RoleServer), s.Native("c", config.RoleServer)
	a.Start(fast...)
	s.AwaitJoined(a.Addr)
	b.Start()
	c.Start()
	s.AwaitJoined(b.Addr)
	s.AwaitJoined(c.Addr)
	s.UseNative(a)
	return a, b, c
}

func warns(m protocol.Status, code reason.Code) bool {
	return slices.ContainsFunc(m.Warnings, func(p protocol.Problem) bool { return p.Code == code })
}

func awaitWarning(s *scenario.Scene, n *scenario.Native, code reason.Code) {
	s.T.Helper()
	s.AwaitStatus(n.Addr, "warns of "+string(code), func(m protocol.Status) bool { return warns(m, code) })
}

func mustCLI(s *scenario.Scene, args ...string) {
	s.T.Helper()
	_, err := s.CLI(args...)
	s.Must(err)
}

func wantRefusal(t *testing.T, s *scenario.Scene, want string, args ...string) {
	t.Helper()
	if _, err := s.CLI(args...); err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("prole-image %s: want an error with %q, got: %v", strings.Join(args, " "), want, err)
	}
}
