//go:build linux && e2e

package e2e

import (
	"testing"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestClusterOfTwoIPFamilies(t *testing.T) {
	s := newScene(t, `k3s: {server: {disable-scheduler: true, cluster-cidr: "10.42.0.0/16,fd00:42::/56", `+
		`service-cidr: "10.43.0.0/16,fd00:43::/112"}}`)
	server := s.Native("server", config.RoleInit)
	server.Start(fast...)
	s.AwaitBlocked(server.Addr, reason.AddressUnfit)
	_, err := server.Output("ip", "address", "add", "2001:db8::7/64", "dev", "eth0", "nodad")
	s.Must(err)
	s.AwaitJoined(server.Addr)
	wantContains(t, "k3s's config", readFile(t, server.Path("/etc/rancher/k3s/config.yaml")),
		server.Addr.String()+",2001:db8::7")
}
