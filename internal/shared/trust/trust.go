// Package trust holds the keys of a cluster and the rules by which machines and
// operators prove themselves to each other. It is plain X.509 over Ed25519:
//
//	cluster key ─┬─ operator credential
//	             └─ image credential ── cluster identity ── node certificate
//
// Only an image that may initialise a cluster can sign an identity. No certificate
// expires, because a board without a clock could not tell.
package trust

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"errors"
	"fmt"
	"math/big"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
)

type Kind string

const (
	KindOperator Kind = "operator"
	KindImage    Kind = "image"
	KindNode     Kind = "node"
	kindIdentity Kind = "identity"
	kindRoot     Kind = "cluster-key"
)

// signers gives, for each kind, the only kind that may sign it.
var signers = map[Kind]Kind{
	KindOperator: kindRoot,
	KindImage:    kindRoot,
	kindIdentity: KindImage,
	KindNode:     kindIdentity,
}

// Holder is what a verified chain says about the one who holds its key.
type Holder struct {
	Kind Kind
	// Role is set for images and nodes.
	Role config.Role
	// Generation is set for images.
	Generation int
	// Name is set for nodes and operators.
	Name string
	// ClusterID is set for nodes.
	ClusterID string
	// KeyID is the fingerprint of the holder's own key.
	KeyID string
	// Replaces is set for an init credential and for the nodes of its cluster: the IDs of
	// the clusters that the operator has given up for it, with spaces between.
	Replaces string
	// earlier is set for a cluster key that has replaced others: their fingerprints, oldest first, between spaces.
	earlier string
}

// Succeeds reports whether the holder is of a cluster that the operator started in place of that one.
func (h Holder) Succeeds(clusterID string) bool {
	return slices.Contains(strings.Fields(h.Replaces), clusterID)
}

// IsServer reports whether the holder is a member with the server role.
func (h Holder) IsServer() bool { return h.Kind == KindNode && h.Role == config.RoleServer }

// ErrForeign means that a chain does not stem from this cluster key.
var ErrForeign = errors.New("the certificate stems from another cluster key")

func Fingerprint(key ed25519.PublicKey) string {
	sum := sha256.Sum256(key)
	return hex.EncodeToString(sum[:])
}

var (
	notBefore = time.Unix(0, 0).UTC()
	// notAfter is RFC 5280's value for "no expiry".
	notAfter = time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC)
)

// uri is how a certificate states its holder, such as prole:image?generation=1&role=auto.
func (h Holder) uri() *url.URL {
	q := url.Values{}
	for key, value := range map[string]string{
		"role": string(h.Role), "name": h.Name, "replaces": h.Replaces, "earlier": h.earlier,
	} {
		if value != "" {
			q.Set(key, value)
		}
	}
	if h.Generation != 0 {
		q.Set("generation", strconv.Itoa(h.Generation))
	}
	return &url.URL{Scheme: "prole", Opaque: string(h.Kind), RawQuery: q.Encode()}
}

func holderOf(cert *x509.Certificate) (Holder, error) {
	key, ok := cert.PublicKey.(ed25519.PublicKey)
	if !ok || len(cert.URIs) != 1 || cert.URIs[0].Scheme != "prole" {
		return Holder{}, ErrForeign
	}
	q := cert.URIs[0].Query()
	generation, _ := strconv.Atoi(q.Get("generation")) // absent in all but images
	return Holder{
		Kind: Kind(cert.URIs[0].Opaque), Role: config.Role(q.Get("role")),
		Generation: generation, Name: q.Get("name"), KeyID: Fingerprint(key), Replaces: q.Get("replaces"),
	}, nil
}

// sign makes the certificate of h, self-signed if parent is nil. Equal inputs
// give equal bytes, so that builds repeat.
func sign(h Holder, key ed25519.PublicKey, parent *x509.Certificate, signer ed25519.PrivateKey,
) (*x509.Certificate, error) {
	id := sha256.Sum256(slices.Concat(key, []byte(h.uri().String())))
	template := &x509.Certificate{
		SerialNumber: new(big.Int).SetBytes(id[:16]),
		SubjectKeyId: id[:20],
		Subject:      pkix.Name{CommonName: fmt.Sprintf("prole %s %s", h.Kind, Fingerprint(key)[:16])},
		URIs:         []*url.URL{h.uri()},
		NotBefore:    notBefore, NotAfter: notAfter,
		IsCA:     h.Kind == kindRoot || h.Kind == kindIdentity || h.Kind == KindImage && h.Role.MayInit(),
		KeyUsage: x509.KeyUsageDigitalSignature, BasicConstraintsValid: true,
	}
	if template.IsCA {
		template.KeyUsage |= x509.KeyUsageCertSign
	}
	if parent == nil {
		parent = template
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent, key, signer)
	if err != nil {
		return nil, fmt.Errorf("sign a certificate for %s: %w", h.Kind, err)
	}
	return x509.ParseCertificate(der)
}

// maxChain is node, identity, image and cluster key.
const maxChain = 4

// verify checks that chain, leaf first, leads to root by the signers' rule.
func verify(chain []*x509.Certificate, root *x509.Certificate) (Holder, error) {
	if len(chain) < 2 || len(chain) > maxChain {
		return Holder{}, ErrForeign
	}
	// The peer's own copy of the root is not believed.
	chain = slices.Concat(chain[:len(chain)-1], []*x509.Certificate{root})
	holders := make([]Holder, len(chain))
	for i := len(chain) - 1; i >= 0; i-- {
		h, err := holderOf(chain[i])
		if err != nil {
			return Holder{}, err
		}
		holders[i] = h
		if i == len(chain)-1 {
			continue
		}
		// This also refuses a signer that is no CA, such as an agent's image.
		if chain[i].CheckSignatureFrom(chain[i+1]) != nil {
			return Holder{}, ErrForeign
		}
		if want, ok := signers[holders[i].Kind]; !ok || holders[i+1].Kind != want {
			return Holder{}, fmt.Errorf("a %q certificate may not be signed by %q", holders[i].Kind, holders[i+1].Kind)
		}
	}
	leaf := holders[0]
	// Only what the cluster key itself has signed can give up a cluster.
	leaf.Replaces = holders[len(holders)-2].Replaces
	switch leaf.Kind {
	case KindNode:
		leaf.ClusterID = holders[1].KeyID
	case kindIdentity:
		leaf.ClusterID = leaf.KeyID
	}
	return leaf, nil
}
