package k3s

import (
	"crypto"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const kubeletPrefix = "system:node:"

func (k Kubelet) pair() (tls.Certificate, error) {
	return tls.LoadX509KeyPair(k.in.path(agentDir, "client-kubelet.crt"), k.in.path(agentDir, "client-kubelet.key"))
}

func (k Kubelet) NodeName() (string, error) {
	pair, err := k.pair()
	if err != nil {
		return "", err
	}
	return strings.TrimPrefix(pair.Leaf.Subject.CommonName, kubeletPrefix), nil
}

func (k Kubelet) mac(csr []byte) []byte {
	h := hmac.New(sha256.New, []byte(k.in.Tokens().Password()))
	h.Write(csr)
	return h.Sum(nil)
}

// Prove shows that the sender of a certificate request is this k3s, and with server that it has the server token.
func (k Kubelet) Prove(csr []byte, server bool) (*protocol.Proof, error) {
	pair, err := k.pair()
	if err != nil {
		return nil, err
	}
	sum := sha256.Sum256(csr)
	p := &protocol.Proof{Certificate: pair.Leaf.Raw}
	if server {
		p.MAC = k.mac(csr)
	}
	p.Signature, err = pair.PrivateKey.(crypto.Signer).Sign(rand.Reader, sum[:], crypto.SHA256)
	return p, err
}

// CheckProof is the other side of Prove, on a server of the same cluster.
func (k Kubelet) CheckProof(p *protocol.Proof, csr []byte, node string, server bool) error {
	roots, err := k.in.pool("client-ca.crt")
	if err != nil {
		return err
	}
	options := x509.VerifyOptions{Roots: roots, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	cert, err := x509.ParseCertificate(p.Certificate)
	if err == nil {
		_, err = cert.Verify(options)
	}
	switch {
	case err != nil:
		return fmt.Errorf("its k3s is not of this cluster: %w", err)
	case cert.Subject.CommonName != kubeletPrefix+node,
		cert.CheckSignature(x509.ECDSAWithSHA256, csr, p.Signature) != nil:
		return fmt.Errorf("it does not hold the key of the Node %s", node)
	case server && !hmac.Equal(p.MAC, k.mac(csr)):
		return errors.New("it does not hold the server token")
	}
	return nil
}

// HasCertificate reports whether an agent can start at that time without
// a live token. The certificate lasts a year from k3s's last start.
func (k Kubelet) HasCertificate(at time.Time) bool {
	pair, err := k.pair()
	return err == nil && at.Before(pair.Leaf.NotAfter)
}

// FirstExpiry is when the first of the certificates that a start of k3s renews runs out. It is zero if there are none.
func (i Install) FirstExpiry() time.Time { return i.firstExpiry(false) }

// AuthorityExpiry is the same for those that sign them, which nothing renews.
func (i Install) AuthorityExpiry() time.Time { return i.firstExpiry(true) }

func (i Install) firstExpiry(authorities bool) (first time.Time) {
	for _, pattern := range []string{agentDir + "/*.crt", serverDir + "/tls/*.crt", serverDir + "/tls/*/*.crt"} {
		files, _ := filepath.Glob(i.path(pattern)) // the patterns are valid
		for _, file := range files {
			data, _ := os.ReadFile(file)
			block, _ := pem.Decode(data)
			if block == nil {
				continue
			}
			cert, err := x509.ParseCertificate(block.Bytes)
			if err == nil && cert.IsCA == authorities && (first.IsZero() || cert.NotAfter.Before(first)) {
				first = cert.NotAfter
			}
		}
	}
	return first
}
