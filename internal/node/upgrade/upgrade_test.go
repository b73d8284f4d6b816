package upgrade

import (
	"fmt"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func TestCheck(t *testing.T) {
	target := k3srelease.Version{Major: 1, Minor: 35, Patch: 2, Revision: 1}
	for _, c := range []struct {
		server, agent string
		down          bool
		want          string
	}{
		{"v1.34.9+k3s1", "v1.34.1+k3s1", false, "<nil>"},
		{"v1.35.2+k3s1", "v1.34.1+k3s1", false, "<nil>"},
		{"v1.35.2+k3s2", "v1.34.1+k3s1", false, "cannot be downgraded"},
		{"v1.34.9+k3s1", "v1.33.1+k3s1", false, "agent runs v1.33.1+k3s1, and no minor version may be skipped"},
		{"v1.34.9+k3s1", "v1.34.9", false, "no release of k3s"},
		{"v1.34.9+k3s1", "v1.34.9+k3s1", true, "the server server is not Ready"},
	} {
		err := check([]protocol.Member{
			{Name: "agent", Role: config.RoleAgent, K3sVersion: c.agent},
			{Name: "server", Role: config.RoleServer, K3sVersion: c.server, Ready: !c.down},
		}, target)
		if !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%+v: %v", c, err)
		}
	}
}
