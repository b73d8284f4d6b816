package trust

import (
	"crypto/ed25519"
	"errors"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/shared/config"
)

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

// IdentityKey is the public half of a node's cluster identity.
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

// Public is the public half of c's own key.
func (c *Credential) Public() ed25519.PublicKey { return c.key.Public() }

// Chain returns the certificates alone, in PEM.
func (c *Credential) Chain() []byte { return encodeChain(c.chain) }

// Credential is the identity as a credential, by which its cluster key is known.
func (i *Identity) Credential() *Credential { return i.cred }
