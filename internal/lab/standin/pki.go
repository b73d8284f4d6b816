//go:build linux

package main

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"time"
)

// Throughout, a stem is the path of a key pair without ".crt" or ".key".

var (
	forClient = []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}
	forServer = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	forBoth   = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth}
)

// An authority is a CA. The first certificate of its bundle signs.
type authority struct {
	pair   tls.Certificate
	bundle []byte
}

// A subject is what a certificate says.
type subject struct {
	name   string
	groups []string
	usage  []x509.ExtKeyUsage
	hosts  []string
}

// ensureKey loads the ECDSA key at path, making it if there is none.
func ensureKey(path string) (*ecdsa.PrivateKey, error) {
	if data, err := os.ReadFile(path); err == nil {
		block, _ := pem.Decode(data)
		if block == nil {
			return nil, fmt.Errorf("%s holds no key", path)
		}
		return x509.ParseECPrivateKey(block.Bytes)
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	der, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return nil, err
	}
	return key, writeFile(path, pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}), 0o600)
}

// ensureAuthority loads a CA, seeded or made earlier, or else makes it. It is
// not backdated, so a node whose clock is behind cannot verify it.
func ensureAuthority(stem, name string) (*authority, error) {
	if !exists(stem+".crt") || !exists(stem+".key") {
		key, err := ensureKey(stem + ".key")
		if err != nil {
			return nil, err
		}
		now := time.Now()
		template := &x509.Certificate{
			Subject:   pkix.Name{CommonName: fmt.Sprintf("%s@%d", name, now.Unix())},
			NotBefore: now, NotAfter: now.AddDate(10, 0, 0),
			KeyUsage: x509.KeyUsageDigitalSignature | x509.KeyUsageKeyEncipherment | x509.KeyUsageCertSign,
			IsCA:     true, BasicConstraintsValid: true,
		}
		der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
		if err != nil {
			return nil, err
		}
		if err := writeFile(stem+".crt", encodeCertificate(der), 0o644); err != nil {
			return nil, err
		}
	}
	pair, err := loadPair(stem)
	if err != nil {
		return nil, err
	}
	bundle, err := os.ReadFile(stem + ".crt")
	return &authority{pair: pair, bundle: bundle}, err
}

// sign returns a certificate for a year, followed by the CA's bundle.
func (a *authority) sign(s subject, key crypto.PublicKey) ([]byte, error) {
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: s.name, Organization: s.groups},
		NotBefore: a.pair.Leaf.NotBefore, NotAfter: time.Now().AddDate(0, 0, 365),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: s.usage,
	}
	for _, h := range s.hosts {
		if ip := net.ParseIP(h); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else if h != "" {
			template.DNSNames = append(template.DNSNames, h)
		}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, a.pair.Leaf, key, a.pair.PrivateKey)
	if err != nil {
		return nil, err
	}
	return append(encodeCertificate(der), a.bundle...), nil
}

// issue writes a new certificate at stem.
func (a *authority) issue(stem string, s subject) (tls.Certificate, error) {
	key, err := ensureKey(stem + ".key")
	if err != nil {
		return tls.Certificate{}, err
	}
	chain, err := a.sign(s, key.Public())
	if err != nil {
		return tls.Certificate{}, err
	}
	if err := writeFile(stem+".crt", chain, 0o644); err != nil {
		return tls.Certificate{}, err
	}
	return loadPair(stem)
}

func loadPair(stem string) (tls.Certificate, error) {
	pair, err := tls.LoadX509KeyPair(stem+".crt", stem+".key")
	if err != nil {
		return pair, fmt.Errorf("load %s.crt: %w", stem, err)
	}
	return pair, nil
}

func encodeCertificate(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

func parseCertificates(bundle []byte) []*x509.Certificate {
	var certs []*x509.Certificate
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		if c, err := x509.ParseCertificate(block.Bytes); err == nil {
			certs = append(certs, c)
		}
	}
	return certs
}

// trusting configures a client that believes only bundle.
func trusting(bundle []byte, own ...tls.Certificate) *tls.Config {
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM(bundle)
	return &tls.Config{RootCAs: pool, Certificates: own}
}

// kubeconfig names the credential's files, or with embed holds their content.
func kubeconfig(url, caFile, stem string, embed bool) ([]byte, error) {
	var failure error
	field := func(key, path string) string {
		if !embed {
			return key + ": " + path
		}
		data, err := os.ReadFile(path)
		failure = errors.Join(failure, err)
		return key + "-data: " + base64.StdEncoding.EncodeToString(data)
	}
	text := fmt.Appendf(nil, `apiVersion: v1
clusters:
- cluster:
    %s
    server: %s
  name: default
contexts:
- context:
    cluster: default
    user: default
  name: default
current-context: default
kind: Config
users:
- name: default
  user:
    %s
    %s
`, field("certificate-authority", caFile), url,
		field("client-certificate", stem+".crt"), field("client-key", stem+".key"))
	return text, failure
}

func writeKubeconfig(path, url, caFile, stem string) error {
	text, err := kubeconfig(url, caFile, stem, false)
	if err != nil {
		return err
	}
	return writeFile(path, text, 0o600)
}
