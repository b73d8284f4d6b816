package trust

import (
	"crypto/ed25519"
	"errors"
	"slices"
)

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

// Sign signs data with c.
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
