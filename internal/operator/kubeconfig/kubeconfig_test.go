package kubeconfig

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/util/cert"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newLogin() *Login {
	l := &Login{Context: "attic", clusterName: "attic-0123abcd", operator: "owner"}
	l.cluster.Server = "https://192.0.2.1:6443"
	return l
}

func selfSigned(subject pkix.Name) (*x509.Certificate, *ecdsa.PrivateKey) {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{Subject: subject, DNSNames: []string{"kubernetes"},
		NotAfter: time.Now().Add(time.Hour)}
	der := must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	return must(x509.ParseCertificate(der)), key
}

func TestAcceptKeepsOnlyCertificates(t *testing.T) {
	leaf, key := selfSigned(pkix.Name{CommonName: "ada"})
	ca := must(cert.EncodeCertificates(leaf))
	l := newLogin()
	hostile := protocol.Access{Certificate: leaf.Raw, CA: slices.Concat(ca, []byte("exec: {command: sh}\n"))}
	if err := l.accept(hostile, key, "ada"); err != nil ||
		string(l.cluster.CertificateAuthorityData) != string(ca) {
		t.Errorf("the CA is %s, %v", l.cluster.CertificateAuthorityData, err)
	}
	master, masterKey := selfSigned(pkix.Name{CommonName: "ada", Organization: []string{"system:masters"}})
	for name, err := range map[string]error{
		"another key":    l.accept(protocol.Access{Certificate: leaf.Raw, CA: ca}, masterKey, "ada"),
		"another user":   l.accept(protocol.Access{Certificate: leaf.Raw, CA: ca}, key, "bob"),
		"a group":        l.accept(protocol.Access{Certificate: master.Raw, CA: ca}, masterKey, "ada"),
		"no CA":          l.accept(protocol.Access{Certificate: leaf.Raw}, key, "ada"),
		"no certificate": l.accept(protocol.Access{CA: ca}, key, "ada"),
	} {
		if err == nil {
			t.Errorf("an answer with %s is accepted", name)
		}
	}
}

func TestCheck(t *testing.T) {
	// The server's certificate lacks its address, and the binding is late.
	leaf, key := selfSigned(pkix.Name{CommonName: "ada"})
	var status atomic.Int32
	status.Store(http.StatusForbidden)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(int(status.Swap(http.StatusOK)))
	}))
	server.TLS = &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{leaf.Raw}, PrivateKey: key}},
		ClientAuth: tls.RequireAnyClientCert}
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	check := func(ca *x509.Certificate) (string, error) {
		l := newLogin()
		l.cluster.Server = server.URL
		err := l.accept(protocol.Access{Certificate: leaf.Raw, CA: must(cert.EncodeCertificates(ca))}, key, "ada")
		err = errors.Join(err, l.Check(t.Context()))
		return string(must(l.YAML())), err
	}

	if text, err := check(leaf); err != nil || !strings.Contains(text, "tls-server-name: kubernetes") {
		t.Errorf("got %v and\n%s", err, text)
	}
	other, _ := selfSigned(pkix.Name{CommonName: "other"})
	if _, err := check(other); hint.Next(err) == "" {
		t.Errorf("with another CA: %v", err)
	}
	status.Store(http.StatusUnauthorized)
	if _, err := check(leaf); hint.Next(err) == "" {
		t.Errorf("when the API does not know the user: %v", err)
	}
}
