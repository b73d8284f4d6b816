//go:build linux

package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"strings"
)

var bootstrapShape = regexp.MustCompile(`^[a-z0-9]{6}\.[a-z0-9]{16}$`)

// A token is a password or a bootstrap token, and the CA hash if it had one.
type token struct {
	caHash, user, password, bearer string
}

func parseToken(text string) (token, error) {
	if text == "" {
		return token{}, errors.New("token must not be empty")
	}
	rest, secure := strings.CutPrefix(text, "K10")
	var t token
	if hash, credential, found := strings.Cut(rest, "::"); secure && found {
		if len(hash) != 0 && len(hash) != 2*sha256.Size {
			return token{}, errors.New("invalid token CA hash length")
		}
		t.caHash, rest = hash, credential
	}
	switch {
	case bootstrapShape.MatchString(rest):
		t.bearer = rest
	case !secure:
		t.password = rest
	default:
		t.user, t.password, _ = strings.Cut(rest, ":")
		if t.password == "" {
			return token{}, errors.New("invalid token format")
		}
	}
	return t, nil
}

// authorization is the header for a token. The user inside the token plays no part.
func (t token) authorization(user string) string {
	if t.bearer != "" {
		return "Bearer " + t.bearer
	}
	return "Basic " + base64.StdEncoding.EncodeToString([]byte(user+":"+t.password))
}

// passwordFor is the password that a server takes from its own token setting:
// a secure form is unwrapped only when it names that user.
func passwordFor(user, text string) string {
	if t, err := parseToken(text); err == nil && t.user == user {
		return t.password
	}
	return text
}

// caHash hashes the literal PEM, or for a chain that verifies, its root's DER.
func caHash(bundle []byte) string {
	if certs := parseCertificates(bundle); len(certs) > 1 {
		opts := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}
		for _, c := range certs[1:] {
			if len(c.AuthorityKeyId) == 0 || bytes.Equal(c.AuthorityKeyId, c.SubjectKeyId) {
				opts.Roots.AddCert(c)
			} else {
				opts.Intermediates.AddCert(c)
			}
		}
		if chains, err := certs[0].Verify(opts); err == nil {
			bundle = chains[0][len(chains[0])-1].Raw
		}
	}
	return digest(bundle)
}

func digest(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:])
}

// trustServer downloads the server's CA bundle and holds it to the token's
// hash. No secret is sent before that. The system's trust store is not tried,
// since it never holds a test cluster's CA.
func trustServer(ctx context.Context, url string, t token) ([]byte, error) {
	if !strings.HasPrefix(url, "https://") {
		return nil, errors.New("only https:// URLs are supported, invalid scheme: " + url)
	}
	unverified := newClient(url, &tls.Config{InsecureSkipVerify: true}, supervisorTimeout)
	defer unverified.close()
	bundle, err := unverified.raw(ctx, "GET", "/cacerts", nil)
	if err != nil {
		return nil, fmt.Errorf("failed to get CA certs: %w", err)
	}
	verified := newClient(url, trusting(bundle), supervisorTimeout)
	defer verified.close()
	if _, err := verified.raw(ctx, "GET", "/cacerts", nil); err != nil {
		return nil, fmt.Errorf("CA cert validation failed: %w", err)
	}
	if t.caHash == "" {
		logf("warning",
			"Cluster CA certificate is not trusted by the host CA bundle, but the token does not include a CA hash")
	} else if got := caHash(bundle); got != t.caHash {
		return nil, fmt.Errorf("token CA hash does not match the Cluster CA certificate hash: %s != %s", t.caHash, got)
	}
	return bundle, nil
}
