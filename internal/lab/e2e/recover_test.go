//go:build linux && e2e

package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// bareServers is a cluster of three with nothing but etcd and the API.
const bareServers = "servers: 3\nk3s: {server: {disable-scheduler: true, disable-controller-manager: true}}\n"

// renumber moves a machine to the subnet of a new router.
func renumber(s *scenario.Scene, h *lab.Host) {
	h.Addr = netip.AddrFrom4([4]byte{198, 51, 100, h.Addr.As4()[3]})
	_, err := h.Output("sh", "-ec", fmt.Sprintf("ip -4 address flush dev eth0; ip address add %s/24 dev eth0; "+
		"ip route replace default via 198.51.100.1", h.Addr))
	s.Must(err)
}

func wantConfigMaps(s *scenario.Scene, on *scenario.Native, names ...string) {
	s.T.Helper()
	s.UseNative(on)
	s.MustKubectl(append([]string{"get", "configmaps"}, names...)...)
}

func TestUpkeepRecoversOnANewSubnet(t *testing.T) {
	s := newScene(t, bareServers)
	a, b, c := startServers(s)
	agent := s.Native("agent", config.RoleAgent)
	agent.Start()
	s.AwaitJoined(agent.Addr)
	s.MustKubectl("label", "node", "c", "by=hand")
	uids := nodeUID(s, "c") + nodeUID(s, "agent")
	wantRefusal(t, s, "has a quorum", "recover", "a", "--yes")
	wantRefusal(t, s, "is no server", "recover", "agent", "--yes")

	s.Say("c misses the last write, and the others lose their power right after it")
	c.PowerCut()
	s.Await("a and b go on", func() error {
		_, err := s.Kubectl("annotate", "node", "a", "--overwrite", "written=yes")
		return err
	})
	s.MustKubectl("create", "configmap", "last")
	all := []*scenario.Native{a, b, agent, c}
	for _, n := range all[:3] {
		n.PowerCut()
	}
	renumber(s, s.Laptop)
	for _, n := range all {
		renumber(s, n.Host)
		n.Start("-speed", "4")
	}
	for _, n := range []*scenario.Native{a, b, c} {
		s.AwaitBlocked(n.Addr, reason.AddressChanged)
	}
	wantContains(t, "status", output(s, "status"), "prole-image recover a")

	_, err := s.CLI("recover", "c", "--yes")
	newest := regexp.MustCompile(`([ab]) has newer data than c`).FindStringSubmatch(fmt.Sprint(err))
	if newest == nil {
		t.Fatalf("the server that is behind: %v", err)
	}
	wantContains(t, "recover", output(s, "recover", newest[1], "--yes"), "is recovered")
	for _, n := range all {
		s.AwaitJoined(n.Addr)
	}
	c.AwaitEtcd("a", "b", "c")
	wantConfigMaps(s, c, "last")
	wantContains(t, "the labelled Nodes", s.MustKubectl("get", "nodes", "-l", "by=hand", "-o", "name"), "node/c")
	if nodeUID(s, "c")+nodeUID(s, "agent") != uids {
		t.Error("a machine has become another Node")
	}
}

func TestUpkeepRecoversFromTheLastServer(t *testing.T) {
	s := newScene(t, bareServers)
	a, b, c := startServers(s)
	s.MustKubectl("create", "configmap", "before")
	a.PowerCut()
	c.PowerCut()
	b.PowerCut()
	b.Start("-speed", "3")
	awaitLog(s, b, "Waiting for etcd")
	wantRefusal(t, s, "a (it does not answer as a server), c (it does not", "recover", "b")

	s.Say("a reset that k3s refuses leaves the datastore as it was")
	const data = "/var/lib/rancher/k3s/"
	token, name := b.Path(data+"server/token"), readFile(t, b.Path(data+"server/db/etcd/name"))
	s.Must(os.Rename(token, token+".away"))
	wantRefusal(t, s, "was not recovered", "recover", "b", "--yes")
	s.Must(os.Rename(token+".away", token))
	if readFile(t, b.Path(data+"server/db/etcd/name")) != name {
		t.Error("the member has changed")
	}

	s.Say("the power fails in the midst of the next")
	command := s.Lab.Start("recover", s.Laptop.Command(s.Binary("./cmd/prole-image", "amd64"),
		"recover", "b", "--yes", "--config", s.Config))
	for err := os.ErrNotExist; err != nil && command.Running(); {
		time.Sleep(5 * time.Millisecond)
		_, err = os.Stat(b.Path(data + "server/db/reset-flag"))
	}
	b.PowerCut()
	b.Start("-speed", "3")
	if err := command.Wait(s.Timeout); err != nil {
		t.Fatalf("%v: %s", err, command.Log())
	}
	b.AwaitEtcd("b")
	wantConfigMaps(s, b, "before")
	kept, _ := filepath.Glob(b.Path(data + "prole-set-aside/*/etcd-before-recover/name"))
	if len(kept) != 1 || strings.TrimSpace(readFile(t, kept[0])) != strings.TrimSpace(name) {
		t.Errorf("etcd's files are kept as %v", kept)
	}
	s.MustKubectl("create", "configmap", "after")

	s.Say("the dead servers come back, with a quorum of their own")
	a.Start("-speed", "3")
	c.Start("-speed", "3")
	b.AwaitEtcd("a", "b", "c")
	s.AwaitJoined(a.Addr)
	wantConfigMaps(s, a, "before", "after")
}
