package admit

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"testing"

	admission "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Whatever an agent's image sends, it gets past the checks only as an agent,
// with its own key and a name that is safe in a path.
func FuzzEnrolment(f *testing.F) {
	key, image := labtest.FixedKey(1), trust.Holder{Kind: trust.KindImage, Role: config.RoleAgent}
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
		return req, who, err == nil && new(Server).permit(image, who, req.Role) == nil
	}
	for i, req := range []protocol.Enrolment{
		{Name: "pi", Role: config.RoleAgent},
		{Name: "pi", Role: config.RoleAuto},
		{Name: "../pi", Role: config.RoleAgent},
	} {
		req.CSR = csr
		text, _ := json.Marshal(req)
		if _, _, ok := passes(text); ok != (i == 0) {
			f.Fatalf("%s: passes is %t", text, ok)
		}
		f.Add(text)
	}
	safe := regexp.MustCompile(`^[a-z0-9][a-z0-9.-]{0,62}$`)
	f.Fuzz(func(t *testing.T, text []byte) {
		req, who, ok := passes(text)
		if ok && (req.Role != config.RoleAgent || who.Key != key.Fingerprint() || !safe.MatchString(who.Name)) {
			t.Errorf("%s passes", text)
		}
	})
}

func TestAMemberEnrolsOnlyAsItself(t *testing.T) {
	key, err := trust.NewClusterKey()
	if err != nil {
		t.Fatal(err)
	}
	image, err := key.ImageCredential(config.RoleInit, 1)
	if err != nil {
		t.Fatal(err)
	}
	server := new(Server)
	server.Identity, err = image.NewIdentity()
	if err != nil {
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
		member := trust.Holder{
			Kind: trust.KindNode, Role: config.RoleAgent, Name: "pi", KeyID: "its", ClusterID: tc.cluster,
		}
		if err := server.permit(member, tc.as, config.RoleAgent); (err == nil) != (name == "") {
			t.Errorf("with %q: %v", name, err)
		}
	}
}

// The policy is text in the node, so nothing else holds it to the API's types.
func TestThePolicyTextIsOfTheAPIsTypes(t *testing.T) {
	condition := "request.userInfo.username in [" + quotedKubelet("pi") + "]"
	var policy admission.ValidatingAdmissionPolicy
	var binding admission.ValidatingAdmissionPolicyBinding
	if err := errors.Join(yaml.UnmarshalStrict(fmt.Appendf(nil, policyText, "7", condition), &policy),
		yaml.UnmarshalStrict([]byte(bindingText), &binding)); err != nil {
		t.Fatal(err)
	}
	if policy.ResourceVersion != "7" || policy.Spec.MatchConditions[0].Expression != condition {
		t.Errorf("the policy is %+v", policy)
	}
	if binding.Spec.PolicyName != policy.Name || binding.Spec.ValidationActions[0] != admission.Deny {
		t.Errorf("the binding is %+v", binding)
	}
}
