package k3s

import (
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"time"
)

// HasCertificate reports whether an agent can start at that time without
// a live token. The certificate lasts a year from k3s's last start.
func (k Kubelet) HasCertificate(at time.Time) bool {
	pair, err := k.pair()
	return err == nil && at.Before(pair.Leaf.NotAfter)
}

// FirstExpiry is when the first of the certificates that a start of k3s renews runs out. It is zero if there are none.
func (i Install) FirstExpiry() (first time.Time) {
	for _, pattern := range []string{agentDir + "/*.crt", serverDir + "/tls/*.crt", serverDir + "/tls/*/*.crt"} {
		files, _ := filepath.Glob(i.path(pattern)) // the patterns are valid
		for _, file := range files {
			data, _ := os.ReadFile(file)
			block, _ := pem.Decode(data)
			if block == nil {
				continue
			}
			if cert, err := x509.ParseCertificate(block.Bytes); err == nil && !cert.IsCA && (first.IsZero() || cert.NotAfter.Before(first)) {
				first = cert.NotAfter
			}
		}
	}
	return first
}
