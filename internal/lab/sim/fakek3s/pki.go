package fakek3s

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"
)

// An authority stands for all the CAs of a cluster.
type authority struct {
	certificate *x509.Certificate
	key         keyPair
	pem, hash   string
}

type keyPair struct {
	*ecdsa.PrivateKey
	pem string
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func encodePEM(kind string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
}

func newKey() keyPair {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	return keyPair{key, encodePEM("EC PRIVATE KEY", must(x509.MarshalECPrivateKey(key)))}
}

// kubeletKey is that of every kubelet, as in the releases of k3s where the server hands it out.
var kubeletKey = sync.OnceValue(newKey)

func (w *World) newAuthority(now time.Time) *authority {
	key := newKey()
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: fmt.Sprint("k3s-ca@", w.next())},
		NotBefore: now.Add(-time.Hour), NotAfter: now.AddDate(10, 0, 0),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	der := must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key.PrivateKey))
	a := &authority{certificate: must(x509.ParseCertificate(der)), key: key, pem: encodePEM("CERTIFICATE", der)}
	a.hash = fmt.Sprintf("%x", sha256.Sum256([]byte(a.pem)))
	if w.authorities == nil {
		w.authorities = map[string]*authority{}
	}
	w.authorities[a.pem] = a
	return a
}

// files are those that all servers of a cluster have alike, by their names in the data directory.
func (a *authority) files() [][2]string {
	return [][2]string{
		{"server/tls/server-ca.crt", a.pem},
		{"server/tls/client-ca.crt", a.pem},
		{"server/tls/client-ca.key", a.key.pem},
	}
}

func (a *authority) certifyKubelet(node string, until time.Time) string {
	return encodePEM("CERTIFICATE", must(x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject:   pkix.Name{CommonName: kubeletUser(node), Organization: []string{"system:nodes"}},
		NotBefore: a.certificate.NotBefore, NotAfter: until,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, a.certificate, kubeletKey().Public(), a.key.PrivateKey)))
}

// hasCertified reports whether text is this authority's certificate for a node, and good at that time.
func (a *authority) hasCertified(text, node string, now time.Time) bool {
	block, _ := pem.Decode([]byte(text))
	if block == nil {
		return false
	}
	c, err := x509.ParseCertificate(block.Bytes)
	return err == nil && c.Issuer.CommonName == a.certificate.Subject.CommonName &&
		c.Subject.CommonName == kubeletUser(node) && now.Before(c.NotAfter)
}

func kubeletUser(node string) string { return "system:node:" + node }

// trustedBy is a client's check of a server, with the hash in its token and its own clock.
func (a *authority) trustedBy(t token, now time.Time) error {
	switch {
	case now.Before(a.certificate.NotBefore), now.After(a.certificate.NotAfter):
		return errors.New("CA cert validation failed: x509: certificate has expired or is not yet valid")
	case t.hash != "" && t.hash != a.hash:
		return errors.New("token CA hash does not match the Cluster CA certificate hash")
	}
	return nil
}

// A token has a password, which for a bootstrap token is ID.SECRET, and in its secure form the hash of the CA.
type token struct{ hash, password string }

func parseToken(text string) (t token) {
	rest, secure := strings.CutPrefix(text, "K10")
	if !secure {
		return token{password: text}
	}
	t.hash, t.password, _ = strings.Cut(rest, "::")
	if _, password, ok := strings.Cut(t.password, ":"); ok {
		t.password = password
	}
	return t
}

// The hosts in a kubeconfig say who calls, and under which CA, since there is no TLS to do that.
const (
	adminHost   = "admin"
	kubeletHost = "kubelet"
	hostSuffix  = ".k3s.invalid"
)

func (a *authority) host(user string) string { return user + "." + a.hash[:12] + hostSuffix }

func (a *authority) kubeconfig(user string) string {
	return `{"apiVersion": "v1", "kind": "Config", "current-context": "default",
"contexts": [{"name": "default", "context": {"cluster": "default"}}],
"clusters": [{"name": "default", "cluster": {"server": "https://` + a.host(user) + `:6443"}}]}
`
}
