//go:build linux

package firstboot

import (
	"encoding/json"
	"slices"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Whatever a server answers, an agent takes only its own certificate, and a token that pins a CA.
func FuzzGrant(f *testing.F) {
	cluster := &trust.ClusterKey{Key: labtest.FixedKey(1)}
	card, err := cluster.ImageCredential(config.RoleInit, 1)
	if err != nil {
		f.Fatal(err)
	}
	identity, err := card.NewIdentity()
	if err != nil {
		f.Fatal(err)
	}
	n, key, asked := &node{image: card}, labtest.FixedKey(2), protocol.Enrolment{Name: "pi", Role: config.RoleAgent}
	for _, who := range []protocol.Enrolment{asked, {Name: "other", Role: config.RoleAgent}, {Name: "pi", Role: config.RoleServer}} {
		g := protocol.Grant{Token: k3s.Secure("hash", "id.secret"), CheckInResponse: protocol.CheckInResponse{URL: "https://192.0.2.1:6443", CAHash: "hash"}}
		g.Chain, _ = identity.SignNode(key.Public(), who.Name, who.Role)
		if err := n.checkGrant(g, key, asked, identity.ID()); (err == nil) != (who.Name == asked.Name && who.Role == asked.Role) {
			f.Fatalf("a grant for %+v: %v", who, err)
		}
		text, _ := json.Marshal(g)
		f.Add(text, identity.ID())
	}
	f.Fuzz(func(t *testing.T, text []byte, clusterID string) {
		var g protocol.Grant
		if json.Unmarshal(text, &g) != nil || n.checkGrant(g, key, asked, clusterID) != nil {
			return
		}
		if cred, err := card.Adopt(key, g.Chain); err != nil || cred.Name != "pi" || cred.IsServer() || g.Server != nil || len(g.Token) < len("K10x::") {
			t.Errorf("%s is accepted", text)
		}
	})
}

func TestServersShareTheFoundersSettings(t *testing.T) {
	n := testNode(t, new(time.Now()))
	n.cred.Role = config.RoleServer
	n.member.Settings.K3s = config.K3sKeys{"cluster-cidr": config.Scalar("10.1.0.0/16"), "tls-san": config.List("k3s.example", "both.example")}
	n.manifest.K3s.Server = config.K3sKeys{"cluster-cidr": config.Scalar("10.2.0.0/16"), "service-cidr": config.Scalar("10.3.0.0/16"), "tls-san": config.List("both.example", "card.example")}
	keys := n.k3sConfig(n.manifest, n.own, n.sharedKeys()).Keys
	if len(keys) != 2 || keys["cluster-cidr"].Items[0] != "10.1.0.0/16" || !slices.Equal(keys["tls-san"].Items, []string{"k3s.example", "both.example", "card.example"}) {
		t.Errorf("the server gets %v", keys)
	}
}
