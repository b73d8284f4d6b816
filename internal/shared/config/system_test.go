package config

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const layered = `
packages: [nano, nut=1]
kernel-args: [a=1]
config-txt: ["[pi5]", a=1]
files: [{path: /etc/a, content: top}, {path: /etc/b, content: top}]
host: {sysctl: {vm.a: 1, vm.b: 1, net.ipv4.conf.eth0/20.c: 1}, modules: i2c-dev, units: [a]}
boards:
  rpi4: {packages: [less], host: {sysctl: {vm.a: 2, vm.b: 2}, ntp: a.example}}
  rpi5: {packages: [other], files: [{path: /etc/c, content: other}]}
nodes:
  - match: abcd1234
    packages: [nut=2, nano]
    kernel-args: [a=3]
    config-txt: [b=1]
    files: [{path: /etc//a, content: hunter2, mode: "600"}]
    host: {sysctl: {vm.b: 3, net/ipv4/conf/eth0.20/c: 3}, modules: [i2c_dev, cp210x], units: [a.service, b@c]}
`

func TestListsAddUpAndTheNarrowestWins(t *testing.T) {
	c := mustParse(t, layered)
	machine := c.ForBoard("rpi4").ForMachine(c.Nodes[0])
	equal(t, machine.system(), System{
		Packages: []string{"nano", "nut=2", "less"}, KernelArgs: []string{"a=1", "a=3"},
		ConfigTxt: []string{"[pi5]", "a=1", "[all]", "b=1"},
		Files:     []File{{Path: "/etc/a", Content: "hunter2", Mode: "0600"}, c.Files[1]},
		Host: Host{
			Sysctl:  map[string]string{"vm.a": "2", "vm.b": "3", "net.ipv4.conf.eth0/20.c": "3"},
			Modules: []string{"i2c_dev", "cp210x"}, NTP: []string{"a.example"},
			Units: []string{"a.service", "b@c.service"},
		},
	})
	equal(t, machine.Nodes, []Node{{Match: "abcd1234"}})
	equal(t, c.ForBoard("x86").ForMachine(Node{}).system(), c.system())
	equal(t, c, mustParse(t, layered))
}

func TestHostSettingsAsAPlaybookHasThem(t *testing.T) {
	c := mustParse(t, `host:
  sysctl: {vm.a: True, vm.b: no, vm.c: 262_144, vm.d: off, vm.e: a_1, net.ipv4.conf.*.rp_filter: 0}
  units: [reboot.timer]`)
	equal(t, c.Host, Host{Units: []string{"reboot.timer"}, Sysctl: map[string]string{
		"vm.a": "1", "vm.b": "0", "vm.c": "262144", "vm.d": "off", "vm.e": "a_1", "net.ipv4.conf.*.rp_filter": "0",
	}})
}

func TestPortableCarriesANodesFilesApart(t *testing.T) {
	c := mustParse(t, layered)
	text, err := c.Portable(func(f File) (string, error) { return "carried", nil })
	if err != nil || strings.Contains(string(text), "hunter2") {
		t.Fatalf("%v\n%s", err, text)
	}
	equal(t, c, mustParse(t, layered))
	opened, err := text.Open(strings.ToUpper)
	c.Nodes[0].Files[0] = File{Path: "/etc/a", Source: "CARRIED", Mode: "0600"}
	c.Boards["rpi5"].Files[0] = File{Path: "/etc/c", Source: "CARRIED", Mode: "0644"}
	equal(t, err, nil)
	equal(t, opened, c)
}

func certificate(t testing.TB, seed byte) (der []byte, text string) {
	key := ed25519.NewKeyFromSeed(append(make([]byte, ed25519.SeedSize-1), seed))
	ca := &x509.Certificate{IsCA: true, BasicConstraintsValid: true}
	der, err := x509.CreateCertificate(rand.Reader, ca, ca, key.Public(), key)
	if err != nil {
		t.Fatal(err)
	}
	return der, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

func TestCertificatesAsPeopleSaveThem(t *testing.T) {
	der, a := certificate(t, 1)
	_, b := certificate(t, 2)
	key := string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: []byte("hunter2")}))
	for saved, want := range map[string]string{
		a: a, string(der): a, a + a: a, key + "subject=CN=LAN\n" + a + key: a,
		"\ufeff" + strings.ReplaceAll(a, "\n", "\r\n"):                   a,
		"\xff\xfe" + strings.Join(strings.Split(a, ""), "\x00") + "\x00": a,
		strings.ReplaceAll("\n"+a, "\n", "\n  "):                         a,
		strings.TrimSpace(a) + b:                                         a + b,
		strings.TrimSpace(a) + "\ufeff" + b:                              a + b,
		key:                                                              "it holds no certificate",
		"":                                                               "it holds no certificate",
		a[:100] + "\n" + b:                                               "certificate 1 is damaged",
		a + b[:100]:                                                      "certificate 2 is damaged",
	} {
		dir := t.TempDir()
		equal(t, os.WriteFile(filepath.Join(dir, "LAN ca.pem"), []byte(saved), 0o600), nil)
		c, err := Parse([]byte("host: {ca-certificates: LAN ca.pem}"), filepath.Join(dir, "prole.yaml"))
		if err != nil {
			if !strings.Contains(err.Error(), want) {
				t.Errorf("%q: %v", saved, err)
			}
			continue
		}
		var got string
		for i, f := range c.Files {
			got += string(f.Content)
			equal(t, c.Host.CACertificates[i], f.Path)
			equal(t, f.Path[:len(f.Path)-len("01234567.crt")], "/usr/local/share/ca-certificates/prole-LAN-ca-")
		}
		equal(t, got, want)
	}
}

func FuzzCertificates(f *testing.F) {
	der, text := certificate(f, 1)
	f.Add(der)
	f.Add([]byte(text))
	f.Fuzz(func(t *testing.T, data []byte) {
		if found, err := parseCertificates(data); (err == nil) != (len(found) > 0) {
			t.Errorf("got %d certificates, and %v", len(found), err)
		}
	})
}

func TestArgumentsNeedNoSpaceAfterTheirComma(t *testing.T) {
	const list = "[quiet,splash,a=1,b=2]"
	const text = "kernel-args: " + list + "\nk3s: {agent: {kubelet-arg: " + list + "}}"
	c := mustParse(t, text)
	equal(t, c.KernelArgs, []string{"quiet", "splash", "a=1", "b=2"})
	equal(t, c, mustParse(t, strings.ReplaceAll(text, ",", ", ")))
}
