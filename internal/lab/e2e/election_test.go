//go:build linux && e2e

package e2e

import (
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// Cards of both releases are powered on together. The first by name starts the cluster, whichever release it has.
func TestDay2BothReleasesHoldOneElection(t *testing.T) {
	for name, old := range map[string]map[string]bool{
		"old first": {"node1": true, "node3": true}, "new first": {"node2": true},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t, lean+named("node1", "node2", "node3"))
			var nodes []*scenario.Native
			for _, name := range []string{"node1", "node2", "node3"} {
				n := s.Native(name, config.RoleAuto)
				if nodes = append(nodes, n); old[name] {
					n.ProvisionFirstRelease()
				}
			}
			for _, n := range nodes {
				if old[n.Name] {
					n.Start("installed")
				} else {
					n.Start()
				}
			}
			first := s.AwaitJoined(nodes[0].Addr)
			for _, n := range nodes[1:] {
				if m := s.AwaitJoined(n.Addr); m.ClusterID != first.ClusterID || m.Role != config.RoleAgent {
					t.Errorf("beside\n%s\nthere is\n%s", first, m)
				}
			}
		})
	}
}
