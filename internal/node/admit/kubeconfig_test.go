package admit

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"testing"
	"time"

	"k8s.io/client-go/util/cert"
)

func TestCertifyTakesOnlyTheKeyOfARequest(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(err)
	ca, err := cert.NewSelfSignedCACert(cert.Config{CommonName: "client-ca"}, key)
	check(err)
	signer, now := tls.Certificate{Leaf: ca, PrivateKey: key}, time.Now()
	request := func(key crypto.Signer) []byte {
		der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{
			Subject:  pkix.Name{CommonName: "system:admin", Organization: []string{"system:masters"}},
			DNSNames: []string{"kubernetes"},
		}, key)
		check(err)
		return der
	}

	der, err := certify(signer, "prole:operator:ada", request(key), now)
	check(err)
	leaf, err := x509.ParseCertificate(der)
	check(err)
	check(leaf.CheckSignatureFrom(ca))
	if leaf.Subject.String() != "CN=prole:operator:ada" || leaf.DNSNames != nil || leaf.IsCA ||
		leaf.NotBefore.After(now.Add(-time.Hour)) {
		t.Errorf("the certificate is for %s and %v, from %s", leaf.Subject, leaf.DNSNames, leaf.NotBefore)
	}

	damaged := request(key)
	damaged[len(damaged)-1]++
	for name, csr := range map[string][]byte{
		"empty": nil, "damaged": damaged, "Ed25519": request(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))),
	} {
		if _, err := certify(signer, "prole:operator:ada", csr, now); err == nil {
			t.Errorf("the %s request is signed", name)
		}
	}
}
