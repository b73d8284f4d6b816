package project

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/config"
)

func TestOutlineNeedsOnlyTheConfigAndTheKey(t *testing.T) {
	path := filepath.Join(t.TempDir(), DefaultConfig)
	p, err := Start(path, &config.Starter{})
	if err == nil {
		err = p.Save(io.Discard)
	}
	if err != nil {
		t.Fatal(err)
	}
	configure := func(peer string) {
		if err := os.WriteFile(path, []byte(`cluster: attic
peers: [`+peer+`]
wifi: {ssid: attic, password: {env: PROLE_TEST_UNSET}, country: GB}
user: {password-hash: {file: lost.txt}}
files: [{path: /etc/motd, source: lost.txt}]
k3s: {server: {etcd-s3-secret-key: {env: PROLE_TEST_UNSET}}}
`), 0o644); err != nil {
			t.Fatal(err)
		}
	}

	configure("192.0.2.7")
	if _, err := Open(path); err == nil || !strings.Contains(err.Error(), "PROLE_TEST_UNSET") {
		t.Errorf("Open without the secrets: %v", err)
	}
	if o, _, err := OpenToOperate(path); err != nil || o.Config.Cluster != "attic" ||
		o.Config.Peers[0] != "192.0.2.7" || o.Key.Fingerprint() != p.Key.Fingerprint() {
		t.Errorf("OpenToOperate gives %+v, %v", o, err)
	}
	configure("192.0.2")
	if _, _, err := OpenToOperate(path); err == nil || !strings.Contains(err.Error(), "peers[0]") {
		t.Errorf("OpenToOperate with a bad peer: %v", err)
	}
}
