package trust

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"

	"github.com/prole-image/prole-image/internal/shared/config"
)

// Credential is a private key with its chain up to the cluster key's certificate.
type Credential struct {
	Holder
	key   Key
	chain []*x509.Certificate
}

func newCredential(key Key, chain []*x509.Certificate, root *x509.Certificate) (*Credential, error) {
	h, err := verify(chain, root)
	if err != nil {
		return nil, err
	}
	if h.KeyID != key.Fingerprint() {
		return nil, errors.New("the certificate is for another key")
	}
	return &Credential{h, key, slices.Concat(chain[:len(chain)-1], []*x509.Certificate{root})}, nil
}

func ParseCredential(data []byte) (*Credential, error) {
	key, err := ParseKey(data)
	if err != nil {
		return nil, err
	}
	chain, err := parseChain(data)
	if err != nil {
		return nil, err
	}
	return newCredential(key, chain, chain[len(chain)-1])
}

// PEM returns the private key followed by the chain.
func (c *Credential) PEM() []byte { return append(c.key.PEM(), encodeChain(c.chain)...) }

// KeyFingerprint is the fingerprint of the cluster key that c stems from.
func (c *Credential) KeyFingerprint() string {
	return Fingerprint(c.root().PublicKey.(ed25519.PublicKey))
}

func (c *Credential) root() *x509.Certificate { return c.chain[len(c.chain)-1] }

func (c *Credential) signChain(h Holder, key ed25519.PublicKey) ([]*x509.Certificate, error) {
	cert, err := sign(h, key, c.chain[0], c.key.private)
	if err != nil {
		return nil, err
	}
	return append([]*x509.Certificate{cert}, c.chain...), nil
}

func (c *Credential) issue(h Holder, key Key) (*Credential, error) {
	chain, err := c.signChain(h, key.Public())
	if err != nil {
		return nil, err
	}
	return newCredential(key, chain, c.root())
}

// Adopt joins a key with the chain that a server signed for it, provided that
// the chain stems from the same cluster key as c.
func (c *Credential) Adopt(key Key, chainPEM []byte) (*Credential, error) {
	chain, err := parseChain(chainPEM)
	if err != nil {
		return nil, err
	}
	return newCredential(key, chain, c.root())
}

// Identity is the key that makes a cluster what it is. Only servers hold it.
type Identity struct{ cred *Credential }

// NewIdentity makes the identity of a new cluster. c must be an image that may initialise one.
func (c *Credential) NewIdentity() (*Identity, error) {
	if c.Kind != KindImage || !c.Role.MayInit() {
		return nil, fmt.Errorf("an image of role %s may not initialise a cluster", c.Role)
	}
	key, err := NewKey()
	if err != nil {
		return nil, err
	}
	cred, err := c.issue(Holder{Kind: kindIdentity}, key)
	if err != nil {
		return nil, err
	}
	return &Identity{cred}, nil
}

func ParseIdentity(data []byte) (*Identity, error) {
	cred, err := ParseCredential(data)
	if err != nil {
		return nil, err
	}
	if cred.Kind != kindIdentity {
		return nil, fmt.Errorf("found a certificate for %s in place of a cluster identity", cred.Kind)
	}
	return &Identity{cred}, nil
}

// PEM returns the private key followed by the chain.
func (i *Identity) PEM() []byte { return i.cred.PEM() }

func (i *Identity) ID() string { return i.cred.ClusterID }

// SignNode returns the chain, in PEM, that makes the holder of key the node of that name and role.
func (i *Identity) SignNode(key ed25519.PublicKey, name string, role config.Role) ([]byte, error) {
	chain, err := i.cred.signChain(Holder{Kind: KindNode, Name: name, Role: role}, key)
	return encodeChain(chain), err
}

// Request returns a certificate request, in DER, which proves that its sender holds k.
// It names the cluster, so that a false one cannot pass it on to the true one.
func (k Key) Request(clusterID string) ([]byte, error) {
	request := &x509.CertificateRequest{Subject: pkix.Name{CommonName: clusterID}}
	return x509.CreateCertificateRequest(rand.Reader, request, k.private)
}

// ParseRequest checks a certificate request to this cluster, and returns its key.
func ParseRequest(der []byte, clusterID string) (ed25519.PublicKey, error) {
	csr, err := x509.ParseCertificateRequest(der)
	if err == nil {
		err = csr.CheckSignature()
	}
	if err != nil {
		return nil, fmt.Errorf("bad certificate request: %w", err)
	}
	if csr.Subject.CommonName != clusterID {
		return nil, errors.New("bad certificate request: it was made for another cluster")
	}
	key, ok := csr.PublicKey.(ed25519.PublicKey)
	if !ok {
		return nil, errors.New("bad certificate request: not an Ed25519 key")
	}
	return key, nil
}

// blocks decodes PEM, also after an editor has added a byte order mark.
func blocks(data []byte) (all []*pem.Block) {
	data = bytes.TrimPrefix(data, []byte("\xef\xbb\xbf"))
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		all = append(all, block)
	}
	return all
}

func parseChain(data []byte) (chain []*x509.Certificate, err error) {
	for _, block := range blocks(data) {
		if block.Type != "CERTIFICATE" {
			continue
		}
		cert, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("a certificate is damaged: %w", err)
		}
		chain = append(chain, cert)
	}
	if chain == nil {
		return nil, errors.New("no PEM block CERTIFICATE found")
	}
	return chain, nil
}

func encodeChain(chain []*x509.Certificate) (out []byte) {
	for _, cert := range chain {
		out = append(out, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Raw})...)
	}
	return out
}

func (c *Credential) Peer(state *tls.ConnectionState) (Holder, error) {
	h, err := verify(state.PeerCertificates, c.root())
	if err != nil && c.Kind == KindNode && len(state.PeerCertificates) > 0 {
		// Members know each other by the identity alone, since one may have missed a change of the cluster key.
		fellow, foreign := verify(slices.Concat(state.PeerCertificates[:1], c.chain[1:]), c.root())
		if foreign == nil {
			return fellow, nil
		}
	}
	return h, err
}

// TLSConfig serves either end of a connection. It shows c, and completes a
// handshake only with a peer that stems from the same cluster key and, if
// accept is not nil, that accept lets through. A client sends nothing, not even
// its certificate, to a server that fails.
func (c *Credential) TLSConfig(accept func(Holder) error) *tls.Config {
	own := &tls.Certificate{PrivateKey: c.key.private, Leaf: c.chain[0]}
	for _, cert := range c.chain {
		own.Certificate = append(own.Certificate, cert.Raw)
	}
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{*own},
		ClientAuth:             tls.RequireAnyClientCert,
		SessionTicketsDisabled: true,
		// The standard check needs a host name and a clock. VerifyConnection replaces it.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			peer, err := c.Peer(&state)
			if err != nil || accept == nil {
				return err
			}
			return accept(peer)
		},
	}
}

// Purpose keeps a signature for one thing from serving as another.
type Purpose string

// What an operator signs.
const (
	ForRevision Purpose = "prole revision"
	ForRestore  Purpose = "prole restore"
)

// Signature is an operator's, and holds when a node passes it on.
type Signature struct {
	// Chain is the signer's, in PEM.
	Chain []byte `json:"chain"`
	Value []byte `json:"value"`
}

func (p Purpose) message(data []byte) []byte { return slices.Concat([]byte(p), []byte{0}, data) }

func (c *Credential) Sign(p Purpose, data []byte) Signature {
	return Signature{c.Chain(), ed25519.Sign(c.key.private, p.message(data))}
}

// Signer returns the operator, of c's cluster key, who has signed data.
func (c *Credential) Signer(p Purpose, data []byte, s Signature) (Holder, error) {
	chain, err := parseChain(s.Chain)
	if err != nil {
		return Holder{}, err
	}
	h, err := verify(chain, c.root())
	if err != nil {
		return Holder{}, err
	}
	if h.Kind != KindOperator || !ed25519.Verify(chain[0].PublicKey.(ed25519.PublicKey), p.message(data), s.Value) {
		return Holder{}, errors.New("no operator has signed it")
	}
	return h, nil
}
