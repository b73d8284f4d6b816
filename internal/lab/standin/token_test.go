//go:build linux

package main

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
)

func TestParseToken(t *testing.T) {
	const bootstrap = "abcdef.0123456789abcdef"
	hash := strings.Repeat("a", 64)
	for _, c := range []struct {
		text  string
		want  token
		fault string
	}{
		{text: "a:b::c", want: token{password: "a:b::c"}},
		{text: bootstrap, want: token{bearer: bootstrap}},
		{text: "K10" + hash + "::" + bootstrap, want: token{caHash: hash, bearer: bootstrap}},
		{text: "K10" + hash + "::node:p:q", want: token{caHash: hash, user: "node", password: "p:q"}},
		{text: "K10::server:p", want: token{user: "server", password: "p"}},
		{text: "", fault: "token must not be empty"},
		{text: "K10abc::node:p", fault: "invalid token CA hash length"},
		{text: "K10" + hash + "::p", fault: "invalid token format"},
	} {
		got, err := parseToken(c.text)
		wantError(t, err, c.fault)
		if got != c.want {
			t.Errorf("parseToken(%q) = %+v, want %+v", c.text, got, c.want)
		}
	}
}

func TestCAHash(t *testing.T) {
	stem := filepath.Join(t.TempDir(), "ca")
	ca, err := ensureAuthority(stem, "root")
	must(t, err)
	got := caHash(ca.bundle)
	if got != fmt.Sprintf("%x", sha256.Sum256(ca.bundle)) || got == caHash(bytes.TrimSpace(ca.bundle)) {
		t.Errorf("one certificate: %s is not the hash of the literal PEM", got)
	}
	key, err := ensureKey(stem + "-leaf.key")
	must(t, err)
	chain, err := ca.sign(subject{name: "leaf"}, key.Public())
	must(t, err)
	if got := caHash(chain); got != fmt.Sprintf("%x", sha256.Sum256(ca.pair.Leaf.Raw)) {
		t.Errorf("a chain: %s is not the hash of the root's DER", got)
	}
}
