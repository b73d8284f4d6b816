package config

import (
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"golang.org/x/crypto/ssh"
	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

const testKey = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl me@laptop"

const example = `version: 1
cluster: homelab
servers: 3                      # embedded etcd
join: open
user:
  name: admin
  ssh-keys: ["` + testKey + `"]
wifi: {ssid: café, password: "correct horse", country: GB}
kernel-args: ["usb-storage.quirks=152d:0578:u"]
storage:
  data: auto
  mounts:
    - {path: /mnt/media, device: LABEL=media}
k3s:
  version: v1.36.4+k3s1
  server: {disable: [traefik]}
  agent: {}
registries: {}
nodes:
  - {match: "dc:a6:32:01:02:03", name: pi1, role: server, address: 192.0.2.10/24, labels: {disk: ssd}, taints: []}
`

func mustParse(t *testing.T, text string) *Config {
	t.Helper()
	c, err := Parse([]byte(text), "prole.yaml")
	if err != nil {
		t.Fatalf("%s\n%v", text, err)
	}
	return c
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func writeFiles(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range files {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700),
			os.WriteFile(path, []byte(content), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func TestExample(t *testing.T) {
	equal(t, mustParse(t, example), &Config{
		Version: 1, Cluster: "homelab", Servers: 3, Join: JoinOpen,
		User:       User{Name: "admin", SSHKeys: []string{testKey}},
		WiFi:       WiFiList{{SSID: "café", Password: "correct horse", Country: "GB"}},
		KernelArgs: []string{"usb-storage.quirks=152d:0578:u"},
		Storage:    Storage{Data: DataAuto, Mounts: []Mount{{Path: "/mnt/media", Device: "LABEL=media"}}},
		K3s:        K3s{Version: "v1.36.4+k3s1", K3sSettings: K3sSettings{Server: K3sKeys{"disable": List("traefik")}}},
		Drain:      Drain{300 * time.Second},
		Nodes: []Node{{
			Match: "dc:a6:32:01:02:03", Name: "pi1", Role: RoleServer, Address: "192.0.2.10/24",
			Labels: map[string]string{"disk": "ssd"},
		}},
	})
}

func TestDefaults(t *testing.T) {
	want := &Config{
		Version: 1, Cluster: "prole", Servers: 1, Join: JoinOpen, User: User{Name: "admin"},
		Storage: Storage{Data: "auto"}, K3s: K3s{Version: "stable"}, Drain: Drain{5 * time.Minute},
	}
	for _, text := range []string{"version: 1", "user:\nwifi:\nk3s:\n  server:\nnodes:\n",
		string(Template(Starter{}))} {
		equal(t, mustParse(t, text), want)
	}
}

func TestTemplate(t *testing.T) {
	key := testKey + ` "zoë" \ #1`
	text := string(Template(Starter{Cluster: "007", User: "null", SSHKeys: []string{key}}))
	c := mustParse(t,
		strings.NewReplacer("# wifi", "wifi", "# nodes", "nodes", "#   -", "  -", "# server", "server",
			"{env: WIFI_PASSWORD}", "12345678").Replace(text))
	equal(t, c.Cluster, "007")
	equal(t, c.User, User{Name: "null", SSHKeys: []string{key}})
	if c.WiFi == nil || len(c.Nodes) != 1 || len(c.K3s.Server) != 1 {
		t.Errorf("the commented examples were not read: %+v", c)
	}
	if !strings.HasPrefix(text, "# yaml-language-server: $schema=prole.schema.json\n") {
		t.Errorf("the schema is not named:\n%s", text)
	}
}

func inUTF16(text string, order binary.AppendByteOrder) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

func TestAsPeopleSaveIt(t *testing.T) {
	crlf := strings.ReplaceAll(example, "\n", "\r\n")
	variants := []string{
		"\ufeff" + example, crlf, strings.ReplaceAll(example, "\n", "\r"), "---\n" + example + "---\n",
		inUTF16("\ufeff"+crlf, binary.LittleEndian), inUTF16("\ufeff"+crlf, binary.BigEndian),
		inUTF16(example, binary.LittleEndian),
		strings.NewReplacer("[traefik]", "traefik", `["usb`, `"usb`, `u"]`, `u"`, "GB", "gb", "v1.36", "1.36", "  - {",
			"  {").Replace(example),
		strings.Replace(example, "LABEL=media", `'label="media"'`, 1),
	}
	for _, mac := range []string{"DC-A6-32-01-02-03", "dca6.3201.0203", "DCA632010203", "dc:a6:32:1:2:3",
		"dc a6 32 01 02 03", "dca632-010203"} {
		variants = append(variants, strings.Replace(example, "dc:a6:32:01:02:03", mac, 1))
	}
	for _, text := range variants {
		equal(t, mustParse(t, text), mustParse(t, example))
	}
}

func TestTextStaysAsTyped(t *testing.T) {
	c := mustParse(t, `
wifi: {ssid: 1e3, password: 00123456, country: NO, hidden: yes}
kernel-args: a=1 acpi_osi="Windows 2020"  b
drain: {timeout: 90}
k3s:
  new-keys: shiny
  server: {write-kubeconfig-mode: 0644, debug: on, tls-san+: a.example, shiny: [1.10], v: 010}
nodes:
  - &first {match: 10:20:30:40:50:59, labels: {rack: 010, fast: no}}
  - {<<: *first, match: 00000000ABCDEF12}
`)
	equal(t, c.WiFi[0], WiFi{"1e3", "00123456", "NO", true})
	equal(t, c.KernelArgs, []string{"a=1", `acpi_osi="Windows 2020"`, "b"})
	equal(t, c.Drain.Timeout, 90*time.Second)
	equal(t, c.K3s.Server, K3sKeys{
		"write-kubeconfig-mode": Scalar("0644"), "debug": Scalar("true"), "tls-san+": List("a.example"),
		"shiny": List("1.10"), "v": Scalar("10"),
	})
	equal(t, c.Nodes[0].Match, "10:20:30:40:50:59")
	equal(t, c.Nodes[1], Node{Match: "00000000abcdef12", Labels: map[string]string{"rack": "010", "fast": "no"}})

	// The node gets these types through plain YAML.
	data, err := yaml.Marshal(c)
	var again Config
	if err := errors.Join(err, yaml.Unmarshal(data, &again)); err != nil {
		t.Fatal(err)
	}
	equal(t, &again, c)
}

func TestMatches(t *testing.T) {
	for _, c := range []struct {
		match, id string
		want      bool
	}{
		{"dc:a6:32:01:02:03", "DC:A6:32:01:02:03", true},
		{"dc:a6:32:01:02:03", "dc:a6:32:01:02:04", false},
		{"abcdef12", "00000000ABCDEF12\n", true},
		{"12:34:56:78:90:12", "123456789012", true},
		{"", "0000", false},
	} {
		if got := (Node{Match: c.match}).Matches(c.id); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestSecretsAndLocalFiles(t *testing.T) {
	t.Setenv("REGISTRY_PASSWORD", "from env")
	dir := writeFiles(t, map[string]string{
		"wifi": inUTF16("\ufeff from a file \r\n  \r\n", binary.LittleEndian), "motd": "hello\r\n", "tls/ca.pem": "x",
		"tls/key.pem": "y",
		"prole.yaml": `
wifi: {ssid: a, country: US, password: {file: wifi}}
files:
  - {path: /etc//motd, content: {file: motd}, mode: 600}
  - {path: /etc/empty, content: ""}
k3s: {images: motd, server: {etcd-s3-secret-key: {env: REGISTRY_PASSWORD}}}
registries:
  configs:
    reg.example:5000:
      auth: {username: me, password: {env: REGISTRY_PASSWORD}}
      tls: {ca_file: tls/ca.pem, cert_file: /etc/on-node.crt, key_file: tls/key.pem}
`,
	})
	c, err := Load(filepath.Join(dir, "prole.yaml"))
	if err != nil {
		t.Fatal(err)
	}
	const onNode = "/etc/prole/registries/reg.example_5000/"
	equal(t, c.WiFi[0].Password, " from a file ")
	equal(t, c.K3s.Images, []string{filepath.Join(dir, "motd")})
	equal(t, c.K3s.Server["etcd-s3-secret-key"], Scalar("from env"))
	registry := c.Registries.Configs["reg.example:5000"]
	equal(t, registry.Auth.Password, "from env")
	equal(t, *registry.TLS,
		RegistryTLS{CAFile: onNode + "ca.crt", CertFile: "/etc/on-node.crt", KeyFile: onNode + "client.key"})
	equal(t, c.Files, []File{
		{Path: "/etc/motd", Content: "hello\r\n", Mode: "0600"},
		{Path: "/etc/empty", Mode: "0644"},
		{Path: onNode + "ca.crt", Source: filepath.Join(dir, "tls", "ca.pem"), Mode: "0644"},
		{Path: onNode + "client.key", Source: filepath.Join(dir, "tls", "key.pem"), Mode: "0600"},
	})
}

func TestMissingConfig(t *testing.T) {
	_, err := Load(filepath.Join(t.TempDir(), "prole.yaml"))
	if _, ok := errors.AsType[*Faults](err); !ok || !errors.Is(err, fs.ErrNotExist) || hint.ExitCode(err) != 2 {
		t.Errorf("got %v", err)
	}
}

func TestLocalSSHKeys(t *testing.T) {
	ec, err := ecdsa.GenerateKey(elliptic.P384(), rand.Reader)
	if err != nil {
		t.Fatal(err)
	}
	var lines []string
	for _, key := range []any{&ec.PublicKey, ed25519.NewKeyFromSeed(make([]byte, 32)).Public()} {
		public, err := ssh.NewPublicKey(key)
		if err != nil {
			t.Fatal(err)
		}
		lines = append(lines, strings.TrimSpace(string(ssh.MarshalAuthorizedKey(public))))
	}
	home := writeFiles(t, map[string]string{
		".ssh/id_ecdsa.pub": lines[0] + "\r\n", ".ssh/id_ed25519.pub": lines[1], ".ssh/same.pub": lines[1],
		".ssh/cut.pub": lines[0][:len(lines[0])-8], ".ssh/authorized_keys": testKey,
	})
	equal(t, LocalSSHKeys(home), []LocalKey{
		{filepath.Join(home, ".ssh", "id_ecdsa.pub"), lines[0]},
		{filepath.Join(home, ".ssh", "id_ed25519.pub"), lines[1]},
	})
	equal(t, LocalSSHKeys(t.TempDir()), nil)
}

// FuzzParse checks that any input gives either faults with fixes, or a config that the node can read back.
func FuzzParse(f *testing.F) {
	f.Add(example)
	for _, c := range faultCases {
		f.Add(c.text)
	}
	path := filepath.Join(f.TempDir(), "prole.yaml")
	f.Fuzz(func(t *testing.T, text string) {
		c, err := Parse([]byte(text), path)
		if err != nil {
			for _, fault := range faultsOf(t, err) {
				if fault.Message == "" || fault.Fix == "" || strings.Count(fault.String(), "\n") != 1 {
					t.Errorf("malformed fault %q", fault)
				}
			}
			return
		}
		data, err := yaml.Marshal(c)
		if err := errors.Join(err, yaml.Unmarshal(data, new(Config))); err != nil {
			t.Errorf("%v\n%s", err, data)
		}
	})
}
