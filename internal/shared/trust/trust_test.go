package trust

import (
	"bytes"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func member(image *Credential, id *Identity, name string, role config.Role) *Credential {
	key := must(NewKey())
	public := must(ParseRequest(must(key.Request(id.ID())), id.ID()))
	return must(image.Adopt(key, must(id.SignNode(public, name, role))))
}

func TestImageCredentialsRepeatAndDiffer(t *testing.T) {
	key := must(NewClusterKey())
	saved := append([]byte("\xef\xbb\xbf"), bytes.ReplaceAll(key.PEM(), []byte("\n"), []byte("\r\n"))...)
	again := must(ParseClusterKey(saved))
	first := must(key.ImageCredential(config.RoleAuto, 1))
	if !bytes.Equal(first.PEM(), must(again.ImageCredential(config.RoleAuto, 1)).PEM()) {
		t.Error("the same key, role and generation gave different bytes")
	}
	for _, other := range []*Credential{
		must(key.ImageCredential(config.RoleAuto, 2)), must(key.ImageCredential(config.RoleAgent, 1)),
		must(key.OperatorCredential()),
	} {
		if other.KeyID == first.KeyID || other.KeyID == key.Fingerprint() {
			t.Errorf("%+v shares its key", other.Holder)
		}
	}
	read := must(ParseCredential(first.PEM()))
	if read.Holder != first.Holder || read.Generation != 1 || read.KeyFingerprint() != key.Fingerprint() {
		t.Errorf("read back %+v", read.Holder)
	}
}

func TestOnlyTheRightSignerCounts(t *testing.T) {
	key := must(NewClusterKey())
	auto, agent := must(key.ImageCredential(config.RoleAuto, 1)), must(key.ImageCredential(config.RoleAgent, 1))
	id := must(auto.NewIdentity())
	node := member(agent, id, "pi1", config.RoleAgent)
	if node.ClusterID != id.ID() || node.Name != "pi1" || node.IsServer() {
		t.Fatalf("member is %+v", node.Holder)
	}
	server := Holder{Kind: KindNode, Name: "pi2", Role: config.RoleServer}
	for name, c := range map[string]struct {
		signer *Credential
		claim  Holder
	}{
		"agent image initialises":     {agent, Holder{Kind: kindIdentity}},
		"server image initialises":    {must(key.ImageCredential(config.RoleServer, 1)), Holder{Kind: kindIdentity}},
		"image makes an operator":     {auto, Holder{Kind: KindOperator}},
		"image makes a newer image":   {auto, Holder{Kind: KindImage, Role: config.RoleAuto, Generation: 9}},
		"image makes a server":        {auto, server},
		"node makes a server":         {node, server},
		"identity makes an operator":  {id.cred, Holder{Kind: KindOperator}},
		"identity makes a root":       {id.cred, Holder{Kind: kindRoot}},
		"operator makes another kind": {must(key.OperatorCredential()), Holder{Kind: "other"}},
	} {
		chain := must(c.signer.signChain(c.claim, must(NewKey()).Public()))
		if h, err := verify(chain, auto.root()); err == nil {
			t.Errorf("%s: accepted as %+v", name, h)
		}
	}

	stranger := must(must(NewClusterKey()).ImageCredential(config.RoleAuto, 1))
	if _, err := verify([]*x509.Certificate{stranger.chain[0], auto.root()}, auto.root()); !errors.Is(err, ErrForeign) {
		t.Errorf("a foreign leaf in front of our root: %v", err)
	}
	if _, err := agent.Adopt(must(NewKey()), encodeChain(node.chain)); err == nil {
		t.Error("adopted another node's chain")
	}
}

func TestHandshake(t *testing.T) {
	key := must(NewClusterKey())
	image := must(key.ImageCredential(config.RoleAuto, 1))
	server := member(image, must(image.NewIdentity()), "pi1", config.RoleServer)
	stranger := must(must(NewClusterKey()).ImageCredential(config.RoleAuto, 1))

	shake := func(client, server *tls.Config) (clientErr, serverErr error) {
		l := must(net.Listen("tcp", "127.0.0.1:0"))
		defer l.Close()
		done := make(chan error)
		go func() {
			conn := must(l.Accept())
			defer conn.Close()
			done <- tls.Server(conn, server).Handshake()
		}()
		conn := must(net.Dial("tcp", l.Addr().String()))
		defer conn.Close()
		return tls.Client(conn, client).Handshake(), <-done
	}

	noClock := image.TLSConfig(nil)
	noClock.Time = func() time.Time { return time.Unix(0, 0) }
	if c, s := shake(noClock, server.TLSConfig(nil)); c != nil || s != nil {
		t.Errorf("an image in 1970: client %v, server %v", c, s)
	}
	if c, _ := shake(image.TLSConfig(nil), stranger.TLSConfig(nil)); !errors.Is(c, ErrForeign) {
		t.Errorf("a false server: client says %v", c)
	}
	trusting := stranger.TLSConfig(nil)
	trusting.VerifyConnection = nil
	if _, s := shake(trusting, server.TLSConfig(nil)); !errors.Is(s, ErrForeign) {
		t.Errorf("a foreign image: server says %v", s)
	}
}

// No change to a request makes it pass for another key, or for another cluster.
func FuzzParseRequest(f *testing.F) {
	key := Key{ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))}
	f.Add(must(key.Request("ours")))
	f.Add(must(key.Request("theirs")))
	f.Add(bytes.Replace(must(key.Request("ours")), key.Public(), must(NewKey()).Public(), 1))
	f.Fuzz(func(t *testing.T, der []byte) {
		got, err := ParseRequest(der, "ours")
		if err == nil && (!got.Equal(key.Public()) || bytes.Contains(der, []byte("theirs"))) {
			t.Errorf("%x passes for a request of the key %x", der, got)
		}
	})
}

// Only the cluster key can give up a cluster.
// A stolen image can start one, and write anything below its own certificate.
func TestOnlyAnInitCredentialReplacesACluster(t *testing.T) {
	key, node := must(NewClusterKey()), must(NewKey())
	image := must(key.ImageCredential(config.RoleInit, 1))
	successor := must(must(key.InitCredential([]string{"lost", "older"})).NewIdentity())
	heir := must(image.Adopt(node, must(successor.SignNode(node.Public(), "pi", config.RoleServer))))
	if !heir.Succeeds("lost") || !heir.Succeeds("older") || heir.Succeeds("los") || heir.Succeeds("") {
		t.Errorf("the init credential's cluster replaces %q", heir.Replaces)
	}
	identity := must(image.issue(Holder{Kind: kindIdentity, Replaces: "lost"}, must(NewKey())))
	forged := must(identity.issue(Holder{Kind: KindNode, Role: config.RoleServer, Replaces: "lost"}, node))
	if forged.Succeeds("lost") {
		t.Error("an image's own claim replaces a cluster")
	}
}

// No change to a node's file makes it another's.
func FuzzParseCredential(f *testing.F) {
	image := must(must(NewClusterKey()).ImageCredential(config.RoleInit, 1))
	node := member(image, must(image.NewIdentity()), "pi", config.RoleAgent)
	f.Add(node.key.PEM(), node.chain[0].Raw, encodeChain(node.chain[1:]))
	f.Fuzz(func(t *testing.T, key, leaf, rest []byte) {
		certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: leaf})
		c, err := ParseCredential(slices.Concat(key, certificate, rest))
		if err == nil && (c.Kind != KindNode || c.Name != "pi" || c.Role != config.RoleAgent) {
			t.Errorf("the file passes for %+v", c.Holder)
		}
	})
}
