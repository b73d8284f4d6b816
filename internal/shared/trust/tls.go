package trust

import (
	"crypto/tls"
	"slices"
)

// Peer returns who is at the other end of a connection.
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
