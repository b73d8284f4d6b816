//go:build linux && e2e && vm

package e2e

import (
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// Every machine boots the same image. Root is its data disk, so a reflash wipes it.
func TestClusterOfBootedMachines(t *testing.T) {
	s := newVMScene(t, leanServers)
	image := s.Build("x86", config.RoleAuto)
	var servers []*lab.VM
	for _, name := range []string{"a", "b", "c"} {
		servers = append(servers, s.Boot(lab.VMConfig{Name: name, Image: image, CardBus: lab.Virtio}))
	}
	var cluster string
	wantMember := func(vm *lab.VM, role config.Role) string {
		t.Helper()
		m := s.AwaitJoined(vm.Addr)
		if cluster == "" {
			cluster = m.ClusterID
		}
		if m.Role != role || m.ClusterID != cluster {
			t.Fatalf("want a %s of %.12s:\n%s", role, cluster, m)
		}
		return m.Name
	}
	s.Timeout *= 2 // the first that is waited for may be the last to get its server slot
	var names []string
	for _, vm := range servers {
		names = append(names, wantMember(vm, config.RoleServer))
	}
	first := slices.IndexFunc(servers, func(vm *lab.VM) bool {
		return strings.Contains(s.Run(vm, "journalctl -o cat -u prole-firstboot"), "initialised a cluster")
	})
	firstServer, other := servers[first], servers[(first+1)%3]
	awaitEtcd := func() {
		t.Helper()
		s.AwaitEtcd(other.Addr, func(path string) string { return s.Run(other, "cat "+path) }, names...)
	}
	awaitEtcd()
	s.UseVM(other)

	firstServer.PowerCut()
	fourth := s.Boot(lab.VMConfig{Name: "d", Image: image, CardBus: lab.Virtio, NoTools: true, MemoryMiB: 1024})
	s.AwaitReady(wantMember(fourth, config.RoleAgent))

	firstServer.Reflash(image)
	firstServer.PowerOn()
	s.AwaitBlocked(firstServer.Addr, reason.NameTaken)
	mustCLI(s, "approve", names[first], "--yes")
	s.AwaitReady(wantMember(firstServer, config.RoleServer))
	awaitEtcd()
}
