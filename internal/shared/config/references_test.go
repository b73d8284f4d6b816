package config

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"gopkg.in/yaml.v3"
)

// checkout writes files, given as name and content, and returns the path of prole.yaml among them.
func checkout(t *testing.T, files ...string) string {
	t.Helper()
	dir := t.TempDir()
	t.Setenv("HOME", filepath.Join(dir, "home"))
	for i := 0; i < len(files); i += 2 {
		path := filepath.Join(dir, files[i])
		err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(files[i+1]), 0o644))
		if err != nil {
			t.Fatal(err)
		}
	}
	return filepath.Join(dir, "prole.yaml")
}

func faultKeys(err error) (keys []string) {
	if faults, ok := errors.AsType[*Faults](err); ok {
		for _, f := range faults.List {
			keys = append(keys, f.Key)
		}
	}
	return keys
}

const (
	adaKey = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA ada@café"
	bobKey = `from="192.0.2.0/24" ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBB`
)

func TestSSHKeysFromFiles(t *testing.T) {
	team := "# the team\r\n\r\n  " + adaKey + " \r\n" + bobKey
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(team)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	t.Setenv("KEYS", team)
	for _, list := range []string{
		"{file: keys/team}", "[{file: bom}]", "[{file: wide}]", "[{env: KEYS}]",
		"[{file: ~/.ssh/id.pub}, '" + bobKey + "', {file: keys/team}]",
	} {
		c, err := Load(checkout(t, "prole.yaml", "user: {ssh-keys: "+list+"}", "keys/team", team,
			"bom", "\ufeff"+team+"\n", "wide", string(wide), "home/.ssh/id.pub", adaKey+"\n"))
		if err != nil {
			t.Fatal(err)
		}
		equal(t, c.User.SSHKeys, SSHKeys{adaKey, bobKey})
	}
}

func TestABadKeyFileIsNamedAndNeverShown(t *testing.T) {
	for content, want := range map[string]string{
		"-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2\n-----END OPENSSH PRIVATE KEY-----\n": "is a private key",
		"PuTTY-User-Key-File-3: ssh-ed25519\nPrivate-Lines: 1\nhunter2":                     "is a private key",
		"---- BEGIN SSH2 PUBLIC KEY ----\nhunter2":                                          "ssh-keygen -i",
		adaKey + "\n\nssh-ed25519 hunter2":                                                  "line 3",
		"# hunter2":                                                                         "holds no key",
	} {
		path := checkout(t, "prole.yaml", "user:\n  ssh-keys:\n    - file: id\n", "id", content)
		_, err := Load(path)
		_, _, alsoWithout := LoadWithoutSecrets(path)
		for _, err := range []error{err, alsoWithout} {
			if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") ||
				!strings.Contains(err.Error(), `:3: user.ssh-keys[0]: "id" `) {
				t.Errorf("got %v, want %q", err, want)
			}
		}
	}
}

func FuzzParseSSHKeys(f *testing.F) {
	f.Add([]byte("# a\r\n" + adaKey + "\n" + bobKey))
	f.Fuzz(func(t *testing.T, data []byte) {
		keys, _ := ParseSSHKeys(data)
		for _, key := range keys {
			if strings.ContainsAny(key, "\r\n\x00") || strings.Contains(key, "PRIVATE KEY") {
				t.Errorf("%q would go into authorized_keys", key)
			}
		}
	})
}

const allSecrets = `
user: {ssh-keys: [{file: ~/.ssh/id.pub}, {env: GONE}], password-hash: {file: gone}}
wifi: [{ssid: a, country: GB, password: {env: GONE}}, {ssid: b, password: {file: gone}}]
tailscale: {auth-key: {file: gone}}
files: [{path: /a, content: {file: gone}}, {path: /b, source: gone, mode: "0600"}]
registries:
  configs:
    a.example: {auth: {username: u, auth: {env: GONE}}, tls: {cert_file: prole.yaml, key_file: gone}}
k3s:
  server: {cluster-cidr: {env: GONE}, cluster-dns: {env: GONE}, etcd-s3: {env: GONE}, node-label: [a=b, {env: GONE}]}
addons:
  flux: {url: "git@example.com:a/b", deploy-key: {file: gone}, sops-age-key: {file: gone}}
  charts: [{name: a, repo: "https://example.com", username: u, password: {env: GONE}}]
`

func TestLoadWithoutSecrets(t *testing.T) {
	const external = "external: {url: 'https://192.0.2.1', token: {env: GONE}}"
	for text, want := range map[string]int{allSecrets: 17, external: 1} {
		if _, skipped, err := LoadWithoutSecrets(checkout(t, "prole.yaml", text)); err != nil || len(skipped) != want {
			t.Errorf("skipped %d, %q: %v", len(skipped), skipped, err)
		}
	}
	// What is wrong beside a secret, or about its key, is still found.
	for text, want := range map[string]string{
		"k3s: {server: {tokn: {env: GONE}}}":                          "k3s.server.tokn",
		"k3s: {agent: {node-taint: [{env: GONE}, bad]}}":              "k3s.agent.node-taint",
		"registries: {configs: {a: {auth: {password: {env: GONE}}}}}": "registries.configs.a.auth.username",
		"wifi: {ssid: a, country: GB, password: {env: $GONE}}":        "wifi.password",
		"wifi: {ssid: a, country: GB, password: {flie: gone}}":        "wifi.password",
		"wifi: {ssid: a, country: GB, password: short}":               "wifi.password",
		"files: [{path: /a, source: gone}]":                           "files[0].source",
	} {
		_, _, err := LoadWithoutSecrets(checkout(t, "prole.yaml", text))
		equal(t, faultKeys(err), []string{want})
	}
}

func TestNetworkFaults(t *testing.T) {
	for text, want := range map[string]string{
		"network: {vlan: 0}":                                          "network.vlan",
		"network: {vlan: 4095}":                                       "network.vlan",
		"network: {vlan: twenty}":                                     "network.vlan",
		"network: {vlan: 20, interface: eth0.20}":                     "network.interface",
		"network: {vlan: 20, ignore: [vlan]}":                         "network.ignore[0]",
		"nodes: [{match: abcd, network: {vlan: 2, interface: wifi}}]": "nodes[0].network.vlan",
		"wifi: [{ssid: a}, {ssid: b}]":                                "wifi[0].country",
		"wifi: [{ssid: a, country: GB}, {ssid: b, country: US}]":      "wifi[1].country",
		"wifi: [{ssid: a, country: GB}, {ssid: a}]":                   "wifi[1].ssid",
		"wifi: [{ssid: a, country: GB}, {ssid: b, password: x}]":      "wifi[1].password",
	} {
		_, err := Parse([]byte(text), "prole.yaml")
		equal(t, faultKeys(err), []string{want})
	}
}

func TestAWiFiListIsStoredWithItsFirstNetworkOnTop(t *testing.T) {
	want := WiFiList{{SSID: "a", Country: "GB"}, {SSID: "b", Password: "12345678", Country: "GB"}}
	equal(t, mustParse(t, "wifi: [{ssid: a}, {ssid: b, password: 12345678, country: gb}]").WiFi, want)
	stored, err := yaml.Marshal(want)
	var list WiFiList
	var first WiFi
	equal(t, errors.Join(err, yaml.Unmarshal(stored, &list), yaml.Unmarshal(stored, &first)), nil)
	equal(t, list, want)
	equal(t, first, want[0])
}
