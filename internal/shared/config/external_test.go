package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestExternal(t *testing.T) {
	token := "K10" + strings.Repeat("ab", 32) + "::node:hunter2"
	good := fmt.Sprintf("external: {url: 'https://192.0.2.1:6443', token: ' %s'}\n", token)
	if c, err := Parse([]byte("version: 1\n"+good), "prole.yaml"); err != nil || string(c.External.Token) != token {
		t.Fatalf("read %+v: %v", c, err)
	}
	for want, text := range map[string]string{
		"external.url":   strings.Replace(good, "https", "http", 1),
		"mDNS":           strings.Replace(good, "192.0.2.1", "pi1.local", 1),
		"IP families":    `k3s: {server: {cluster-cidr: "10.42.0.0/16,fd00::/56"}}`,
		"does not pin":   strings.Replace(good, token, "hunter2", 1),
		"servers":        good + "servers: 3",
		"addons":         good + "addons: {calico: {}}",
		"external.token": "external: {url: 'https://a'}",
	} {
		if _, err := Parse([]byte("version: 1\n"+text), "prole.yaml"); err == nil ||
			!strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("want a fault with %q, got: %v", want, err)
		}
	}
}
