package trust

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/shared/config"
)

// Key is a private key: a node's own, or the one inside a ClusterKey.
type Key struct{ private ed25519.PrivateKey }

func NewKey() (Key, error) {
	_, private, err := ed25519.GenerateKey(nil)
	return Key{private}, err
}

// ParseKey reads the first PKCS #8 block of data.
func ParseKey(data []byte) (Key, error) {
	for _, block := range blocks(data) {
		if block.Type != "PRIVATE KEY" {
			continue
		}
		parsed, err := x509.ParsePKCS8PrivateKey(block.Bytes)
		if err != nil {
			return Key{}, fmt.Errorf("the private key is damaged: %w", err)
		}
		if private, ok := parsed.(ed25519.PrivateKey); ok {
			return Key{private}, nil
		}
		return Key{}, errors.New("the private key is not an Ed25519 key")
	}
	return Key{}, errors.New("no PEM block PRIVATE KEY found")
}

func (k Key) PEM() []byte {
	der, _ := x509.MarshalPKCS8PrivateKey(k.private) // fails only for other key types
	return pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})
}

// Fingerprint identifies the key, and is no secret.
func (k Key) Fingerprint() string { return Fingerprint(k.Public()) }

func (k Key) Public() ed25519.PublicKey { return k.private.Public().(ed25519.PublicKey) }

// ClusterKey is the operator's prole.key, from which all trust stems.
type ClusterKey struct {
	Key
	// earlier are the fingerprints of the keys that it has replaced, oldest first.
	earlier []string
}

const earlierBlock = "PROLE EARLIER KEYS"

func (k *ClusterKey) PEM() []byte {
	if len(k.earlier) == 0 {
		return k.Key.PEM()
	}
	earlier := &pem.Block{Type: earlierBlock, Bytes: []byte(strings.Join(k.earlier, " "))}
	return append(k.Key.PEM(), pem.EncodeToMemory(earlier)...)
}

func NewClusterKey() (*ClusterKey, error) {
	key, err := NewKey()
	return &ClusterKey{Key: key}, err
}

func ParseClusterKey(data []byte) (*ClusterKey, error) {
	key, err := ParseKey(data)
	if err != nil {
		return nil, err
	}
	k := &ClusterKey{Key: key}
	for _, block := range blocks(data) {
		if block.Type == earlierBlock {
			k.earlier = strings.Fields(string(block.Bytes))
		}
	}
	return k, nil
}

// ImageCredential returns what every copy of one image holds. It is derived, not random.
func (k *ClusterKey) ImageCredential(role config.Role, generation int) (*Credential, error) {
	return k.derive(Holder{Kind: KindImage, Role: role, Generation: generation})
}

// InitCredential gives these clusters up as lost: it is a credential that
// may initialise one in their place. Of generation 0, it enrols nowhere.
func (k *ClusterKey) InitCredential(lost []string) (*Credential, error) {
	return k.issue(Holder{Kind: KindImage, Role: config.RoleInit, Replaces: strings.Join(lost, " ")})
}

// Owner is the name of the operator who holds the cluster key.
const Owner = "owner"

// AddOperator returns a credential for another administrator.
func (k *ClusterKey) AddOperator(name string) (*Credential, error) {
	return k.issue(Holder{Kind: KindOperator, Name: name})
}

// issue makes a credential with a random key.
func (k *ClusterKey) issue(h Holder) (*Credential, error) {
	key, err := NewKey()
	if err != nil {
		return nil, err
	}
	return k.certify(h, key)
}

// OperatorCredential returns the credential of the one who holds the cluster key.
func (k *ClusterKey) OperatorCredential() (*Credential, error) {
	return k.derive(Holder{Kind: KindOperator, Name: Owner})
}

func (k *ClusterKey) certify(h Holder, key Key) (*Credential, error) {
	root, err := sign(Holder{Kind: kindRoot, earlier: strings.Join(k.earlier, " ")}, k.Public(), nil, k.private)
	if err != nil {
		return nil, err
	}
	return (&Credential{key: k.Key, chain: []*x509.Certificate{root}}).issue(h, key)
}

func (k *ClusterKey) derive(h Holder) (*Credential, error) {
	seed, err := hkdf.Key(sha256.New, k.private.Seed(), nil, h.uri().String(), ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	return k.certify(h, Key{ed25519.NewKeyFromSeed(seed)})
}

// Earlier lists the fingerprints of the cluster keys that c's has replaced, oldest first.
func (c *Credential) Earlier() []string {
	return strings.Fields(c.root().URIs[0].Query().Get("earlier"))
}

// FirstKey is the fingerprint of the first key in c's line. Disks and mDNS go by it, to outlast a replacement.
func (c *Credential) FirstKey() string { return append(c.Earlier(), c.KeyFingerprint())[0] }

// Follows reports whether c's cluster key has replaced that of old.
func (c *Credential) Follows(old *Credential) bool {
	return slices.Contains(c.Earlier(), old.KeyFingerprint())
}

// NextKey makes the cluster key that is to replace c's.
func (c *Credential) NextKey() (*ClusterKey, error) {
	key, err := NewKey()
	return &ClusterKey{key, append(c.Earlier(), c.KeyFingerprint())}, err
}

func (c *Credential) IdentityKey() ed25519.PublicKey { return c.chain[1].PublicKey.(ed25519.PublicKey) }

// Handover moves a cluster under another cluster key. The identity stays, and with it
// the cluster ID and every node's certificate; only what is above it is new.
type Handover struct {
	// Chain leads from the identity to the new key, in PEM.
	Chain []byte `json:"chain"`
	// Agent and Server replace a member's image credential. They are secrets, and an agent is not given Server.
	Agent  []byte `json:"agent"`
	Server []byte `json:"server,omitempty"`
}

// Handover certifies a cluster's identity under k. replaces is Holder.Replaces of its nodes.
func (k *ClusterKey) Handover(identity ed25519.PublicKey, replaces string, generation int) (*Handover, error) {
	if len(identity) != ed25519.PublicKeySize {
		return nil, errors.New("the cluster identity is not an Ed25519 key")
	}
	initial, err := k.InitCredential(strings.Fields(replaces))
	if err != nil {
		return nil, err
	}
	chain, err := initial.signChain(Holder{Kind: kindIdentity}, identity)
	agent, agentErr := k.ImageCredential(config.RoleAgent, generation)
	server, serverErr := k.ImageCredential(config.RoleAuto, generation)
	if err := errors.Join(err, agentErr, serverErr); err != nil {
		return nil, err
	}
	return &Handover{encodeChain(chain), agent.PEM(), server.PEM()}, nil
}

// Node returns a member's credential under the new key, and the one for its boot disk.
func (h *Handover) Node(old *Credential) (node, image *Credential, err error) {
	above, err := parseChain(h.Chain)
	if err != nil {
		return nil, nil, err
	}
	node, err = newCredential(old.key, slices.Concat(old.chain[:1], above), above[len(above)-1])
	if err != nil {
		return nil, nil, err
	}
	text := h.Agent
	if old.IsServer() {
		text = h.Server
	}
	image, err = ParseCredential(text)
	if err == nil && (image.Kind != KindImage || image.KeyFingerprint() != node.KeyFingerprint()) {
		err = ErrForeign
	}
	return node, image, err
}

// Identity returns the identity under the new key.
func (h *Handover) Identity(old *Identity) (*Identity, error) {
	return ParseIdentity(slices.Concat(old.cred.key.PEM(), h.Chain))
}

func (c *Credential) Public() ed25519.PublicKey { return c.key.Public() }

// Chain returns the certificates alone, in PEM.
func (c *Credential) Chain() []byte { return encodeChain(c.chain) }

// Credential is the identity as a credential, by which its cluster key is known.
func (i *Identity) Credential() *Credential { return i.cred }
