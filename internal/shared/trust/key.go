package trust

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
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
