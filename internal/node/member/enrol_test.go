//go:build linux

package member

import (
	"encoding/json"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// Whatever a server answers, an agent takes only its own certificate, and a token that pins a CA.
func FuzzGrant(f *testing.F) {
	m, key := nodetest.New(f), labtest.FixedKey(2)
	asked := protocol.Enrolment{Name: "pi", Role: config.RoleAgent}
	others := []protocol.Enrolment{{Name: "other", Role: config.RoleAgent}, {Name: "pi", Role: config.RoleServer}}
	for i, who := range append(others, asked) {
		g := protocol.Grant{Token: k3s.Secure("hash", "id.secret")}
		g.URL, g.CAHash = "https://192.0.2.1:6443", "hash"
		g.Chain = nodetest.Must(m.Identity.SignNode(key.Public(), who.Name, who.Role))
		if err := checkGrant(g, m.Image, key, asked, m.Identity.ID()); (err == nil) != (i == len(others)) {
			f.Fatalf("a grant for %+v: %v", who, err)
		}
		f.Add(nodetest.Must(json.Marshal(g)), m.Identity.ID())
	}
	f.Fuzz(func(t *testing.T, answer []byte, clusterID string) {
		var g protocol.Grant
		if json.Unmarshal(answer, &g) != nil || checkGrant(g, m.Image, key, asked, clusterID) != nil {
			return
		}
		cred, err := m.Image.Adopt(key, g.Chain)
		if err != nil || cred.Name != "pi" || cred.IsServer() || g.Server != nil || len(g.Token) < len("K10x::") {
			t.Errorf("%s is accepted", answer)
		}
	})
}

func load(t *testing.T, m *nodetest.Machine) *Member {
	m.Put("/sys/class/net/lo/type", "772")
	k := nodetest.Must(service.Load(m.Host))
	if err := k.Machine.Recognise(); err != nil {
		t.Fatal(err)
	}
	return New(k, func() {})
}

func TestNoDecisionStartsNoCluster(t *testing.T) {
	n := load(t, nodetest.New(t))
	if err := n.Enrolment.Enrol(t.Context(), Decision{}); !reason.Is(err, reason.Electing) || n.State.Enrolled() {
		t.Errorf("got %v, and the membership %+v", err, n.State.Member())
	}
}

func TestAnAdoptedServerNeedsNoWriteToItsBootDisk(t *testing.T) {
	m := nodetest.New(t)
	m.Enrol(config.RoleServer, state.Member{})
	n := load(t, m)
	m.Put(paths.BootDiskDir+"/card.json/in-the-way", "")
	m.Put(state.AdoptionMark+"/in-the-way", "")
	if err := n.Enrolment.Enrol(t.Context(), Decision{}); err != nil || n.State.BootDisk.Warning() == nil {
		t.Errorf("got %v, and the warning %v", err, n.State.BootDisk.Warning())
	}
}
