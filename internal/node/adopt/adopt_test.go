//go:build linux

package adopt

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

const unitPath = unitDir + "/k3s-agent.service"

// machine has an agent named pi7 that has joined, with these files.
func machine(t *testing.T, files map[string]string) k3s.Install {
	k := k3s.Install{Root: t.TempDir()}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		t.Fatal(err)
	}
	cert := &x509.Certificate{Subject: pkix.Name{CommonName: "system:node:pi7"}}
	der, _ := x509.CreateCertificate(rand.Reader, cert, cert, key.Public(), key)
	private, _ := x509.MarshalPKCS8PrivateKey(key)
	const kubelet = k3s.DefaultDataDir + "/agent/client-kubelet"
	files[kubelet+".crt"] = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	files[kubelet+".key"] = string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}))
	files[unitDir+"/multi-user.target.wants/k3s-agent.service"] = ""
	for name, text := range files {
		if err := livefs.Write(k.Root, plan.Write(name, []byte(text), "")); err != nil {
			t.Fatal(err)
		}
	}
	return k
}

const byScript = "[Service]\nEnvironmentFile=-/etc/systemd/system/%n.env\nExecStart=/usr/local/bin/k3s \\\n" +
	"    agent \\\n\t'--node-label' \\\n\t'a=b c' \\\n\t'--debug' \\\n\t'-i=192.0.2.7' \\\n\n"

func TestFindTakesEverySourceOfSettings(t *testing.T) {
	for _, lineEnd := range []string{"\n", "\r\n"} {
		f, err := Find(machine(t, map[string]string{
			unitPath:          byScript,
			unitPath + ".env": "K3S_TOKEN='hunter2'" + lineEnd + "K3S_URL=https://lb:6443" + lineEnd,
			configFile:        "node-label:" + lineEnd + "  - first=1" + lineEnd + "with-node-id: true" + lineEnd,
		}))
		want := config.K3sKeys{
			"node-label": config.List("first=1", "a=b c"), "debug": config.Scalar("true"),
			"node-ip": config.List("192.0.2.7"),
		}
		if err != nil || f.Name != "pi7" || f.Tokens.Token != "hunter2" || f.Adopted.URL != "https://lb:6443" ||
			!reflect.DeepEqual(f.Adopted.Keys, want) || f.Retire != nil {
			t.Errorf("found %+v, with %+v: %v", f, f.Adopted, err)
		}
	}
	if f, err := Find(k3s.Install{Root: t.TempDir()}); f.Adopted != nil || err != nil {
		t.Errorf("with no k3s: %+v, %v", f, err)
	}
}

func TestFindRefusesWhatItCannotKeep(t *testing.T) {
	const agent = "[Service]\nExecStart=/usr/local/bin/k3s agent -s https://a:6443 -t hunter2"
	for want, files := range map[string]map[string]string{
		"is run with docker":        {unitPath: agent + " --docker"},
		"has a variable":            {unitPath: agent + " $MORE"},
		"does not run /usr/local":   {unitPath: strings.Replace(agent, "/usr/local", "/opt", 1)},
		"replaces its command line": {unitPath: agent, unitPath + ".d/mine.conf": "[Service]\nExecStart=\n"},
		"and mine.yaml set debug":   {unitPath: agent + " --debug", configFile + ".d/mine.yaml": "debug: false"},
		"is not YAML":               {unitPath: agent, configFile: "token: {hunter2"},
		"token cannot be found":     {unitPath: byScript},
		"never joined":              {unitPath: agent + " --data-dir /elsewhere"},
		"2 units of k3s, and 2": {
			unitPath: agent, unitDir + "/k3s.service": "", unitDir + "/multi-user.target.wants/k3s.service": "",
		},
	} {
		_, err := Find(machine(t, files))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("want an error with %q, got: %v", want, err)
		}
	}
}

// FuzzWords holds that a word comes back as it was, whatever it has in it, once it is quoted.
func FuzzWords(f *testing.F) {
	f.Add(`a 'b' "c" \`)
	f.Fuzz(func(t *testing.T, word string) {
		_, _ = flags(words(word))
		if !utf8.ValidString(word) || strings.Contains(word, "\n") {
			return
		}
		quoted := `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`, "%", "%%").Replace(word) + `"`
		if got := words("k3s " + quoted + " \\\n end"); !slices.Equal(got, []string{"k3s", word, "end"}) {
			t.Errorf("%s is read as %q", quoted, got)
		}
	})
}
