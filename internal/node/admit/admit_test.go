package admit

import (
	"encoding/json"
	"regexp"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Whatever an agent's card sends, it gets past the checks only as an agent,
// with its own key and a name that is safe in a path.
func FuzzEnrolment(f *testing.F) {
	key, card := labtest.FixedKey(1), trust.Holder{Kind: trust.KindImage, Role: config.RoleAgent}
	csr, err := key.Request("ours")
	if err != nil {
		f.Fatal(err)
	}
	passes := func(text []byte) (req protocol.Enrolment, who holder, ok bool) {
		if json.Unmarshal(text, &req) != nil {
			return req, who, false
		}
		public, err := trust.ParseRequest(req.CSR, "ours")
		who = holder{req.Name, trust.Fingerprint(public)}
		return req, who, err == nil && new(Server).permit(card, who, req.Role) == nil
	}
	for i, req := range []protocol.Enrolment{{Name: "pi", Role: config.RoleAgent}, {Name: "pi", Role: config.RoleAuto}, {Name: "../pi", Role: config.RoleAgent}} {
		req.CSR = csr
		text, _ := json.Marshal(req)
		if _, _, ok := passes(text); ok != (i == 0) {
			f.Fatalf("%s: passes is %t", text, ok)
		}
		f.Add(text)
	}
	safe := regexp.MustCompile(`^[a-z0-9][a-z0-9.-]{0,62}$`)
	f.Fuzz(func(t *testing.T, text []byte) {
		if req, who, ok := passes(text); ok && (req.Role != config.RoleAgent || who.Key != key.Fingerprint() || !safe.MatchString(who.Name)) {
			t.Errorf("%s passes", text)
		}
	})
}

func TestAMemberEnrolsOnlyAsItself(t *testing.T) {
	key, err := trust.NewClusterKey()
	if err != nil {
		t.Fatal(err)
	}
	card, err := key.ImageCredential(config.RoleInit, 1)
	if err != nil {
		t.Fatal(err)
	}
	server := new(Server)
	if server.Identity, err = card.NewIdentity(); err != nil {
		t.Fatal(err)
	}
	for name, tc := range map[string]struct {
		cluster string
		as      holder
	}{
		"":                {server.Identity.ID(), holder{"pi", "its"}},
		"another name":    {server.Identity.ID(), holder{"other", "its"}},
		"another key":     {server.Identity.ID(), holder{"pi", "other"}},
		"another cluster": {"other", holder{"pi", "its"}},
	} {
		member := trust.Holder{Kind: trust.KindNode, Role: config.RoleAgent, Name: "pi", KeyID: "its", ClusterID: tc.cluster}
		if err := server.permit(member, tc.as, config.RoleAgent); (err == nil) != (name == "") {
			t.Errorf("with %q: %v", name, err)
		}
	}
}
