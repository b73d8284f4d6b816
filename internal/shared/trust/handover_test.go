package trust

import (
	"crypto/tls"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/config"
)

func got[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func knows(c, peer *Credential) bool {
	_, err := c.Peer(&tls.ConnectionState{PeerCertificates: peer.chain})
	return err == nil
}

func TestAReplacedKeyEndsAllButTheMembers(t *testing.T) {
	old := got(NewClusterKey())
	flashed, owner := got(old.ImageCredential(config.RoleAuto, 1)), got(old.OperatorCredential())
	identity := got(flashed.NewIdentity())
	member := func(identity *Identity, role config.Role) *Credential {
		key := got(NewKey())
		return got(flashed.Adopt(key, got(identity.SignNode(key.Public(), "pi", role))))
	}
	server, asleep := member(identity, config.RoleServer), member(identity, config.RoleAgent)

	key := got(ParseClusterKey(got(owner.NextKey()).PEM()))
	handover := got(key.Handover(server.IdentityKey(), "", 1))
	moved, image, err := handover.Node(server)
	if err != nil || moved.Holder != server.Holder || !moved.Follows(server) || server.Follows(moved) ||
		moved.FirstKey() != old.Fingerprint() || image.Role != config.RoleAuto {
		t.Fatalf("the server is now %+v, with the image %+v: %v", moved, image, err)
	}
	for name, c := range map[string]struct {
		peer *Credential
		want bool
	}{
		"the new owner":           {got(key.OperatorCredential()), true},
		"a new image":             {image, true},
		"a member that was off":   {asleep, true},
		"the old owner":           {owner, false},
		"an old image":            {flashed, false},
		"an old operator":         {got(old.AddOperator("other")), false},
		"an old image's own node": {member(got(flashed.NewIdentity()), config.RoleServer), false},
	} {
		if knows(moved, c.peer) != c.want || c.want && !knows(c.peer, moved) {
			t.Errorf("%s: want known to be %t", name, c.want)
		}
	}
	_, image, err = (&Handover{Chain: handover.Chain, Agent: handover.Agent}).Node(asleep)
	if err != nil || image.Role != config.RoleAgent {
		t.Errorf("an agent's image gets %+v: %v", image, err)
	}
	if _, _, err := handover.Node(member(got(flashed.NewIdentity()), config.RoleAgent)); err == nil {
		t.Error("the handover fits a node of another cluster")
	}
	again := got(handover.Identity(identity))
	if again.ID() != identity.ID() || again.Credential().KeyFingerprint() != key.Fingerprint() {
		t.Error("the identity has changed, or has not moved")
	}
}

func TestOnlyAnOperatorsSignatureCounts(t *testing.T) {
	key, text := got(NewClusterKey()), []byte("text")
	flashed, operator := got(key.ImageCredential(config.RoleAuto, 1)), got(key.AddOperator("on-call"))
	h, err := flashed.Signer(ForRevision, text, operator.Sign(ForRevision, text))
	if err != nil || h.Name != "on-call" {
		t.Fatalf("the signer is %+v: %v", h, err)
	}
	for name, s := range map[string]Signature{
		"an image":         flashed.Sign(ForRevision, text),
		"another purpose":  operator.Sign(ForRestore, text),
		"another text":     operator.Sign(ForRevision, nil),
		"another key":      got(got(NewClusterKey()).OperatorCredential()).Sign(ForRevision, text),
		"nothing":          {},
		"a borrowed chain": {operator.Chain(), flashed.Sign(ForRevision, text).Value},
	} {
		if _, err := flashed.Signer(ForRevision, text, s); err == nil {
			t.Errorf("the signature of %s counts", name)
		}
	}
}
