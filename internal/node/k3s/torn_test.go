package k3s

import (
	"archive/zip"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestOnlyTornFilesAreSetAside(t *testing.T) {
	const block, programs = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n", "data/1a2b"
	whole := map[string]string{
		"agent/client-kubelet.key": block, "agent/server-ca.crt": "a comment\n" + block + block,
		"server/tls/etcd/peer-ca.key": block, "server/tls/dynamic-cert.json": `{"kind": "Secret"}`,
		"server/cred/passwd":          "a,node,node\nb,server,server\n",
		programs + "/bin/runc":        "a program",
		programs + "/bin/.sha256sums": fmt.Sprintf("%x runc\n", sha256.Sum256([]byte("a program"))),
	}
	install := func(name, content string) Install {
		i := newInstall(t)
		for name, content := range whole {
			put(t, i, DefaultDataDir+"/"+name, content, 0)
		}
		put(t, i, DefaultDataDir+"/"+name, content, 0)
		if err := os.Symlink(DefaultDataDir+"/"+programs, i.path(DefaultDataDir, "data/current")); err != nil {
			t.Fatal(err)
		}
		return i
	}
	for name, content := range whole {
		short, want := content[:len(content)-7], name
		if strings.HasPrefix(name, programs) {
			want = programs
		}
		for _, left := range []string{"", short, short + "\x00\x00\x00\x00\x00\x00\x00"} {
			i := install(name, left)
			torn, err := i.Aside(time.Now()).Torn()
			if err != nil || !slices.Equal(torn, []string{want}) || i.exists(DefaultDataDir, want) {
				t.Errorf("%s as %q: set aside %q (%v)", name, left, torn, err)
			}
		}
	}

	i := install("server/db/state.db", "")
	cni := map[string]bool{
		"flannel/1": false, "results/cbr0-1-eth0": false,
		"networks/cbr0/10.42.0.2": false, "networks/cbr0/lock": true,
	}
	for name := range cni {
		put(t, i, "/var/lib/cni/"+name, "", 0)
	}
	put(t, i, "/var/lib/cni/flannel/2", "{}", 0)
	cni["flannel/2"] = true
	put(t, i, DefaultDataDir+"/server/cred/encryption-state.json", "start-"+strings.Repeat("1a", 32), 0)
	torn, err := i.Aside(time.Now()).Torn()
	if err != nil || torn != nil || !i.exists(DefaultDataDir, programs, programsWhole) {
		t.Errorf("of whole files, %q are set aside (%v)", torn, err)
	}
	for name, kept := range cni {
		if i.exists("/var/lib/cni", name) != kept {
			t.Errorf("%s: kept is %t", name, !kept)
		}
	}
}

func TestNodePassword(t *testing.T) {
	const absent = "absent"
	for _, c := range []struct {
		found                      string
		registered, replaced, lost bool
	}{
		{absent, false, true, false},
		{absent, true, true, true},
		{"", false, true, true},
		{"0123abc", true, true, true},
		{strings.Repeat("\x00", 33), true, true, true},
		{strings.Repeat("0a", 16), true, false, false},
		{"abc123\n", true, false, false},
		{"the owner's", true, false, false},
	} {
		i := newInstall(t)
		if c.found != absent {
			put(t, i, nodePasswordFile, c.found, 0)
		}
		err := i.Kubelet().ProvidePassword(c.registered)
		got := i.readLine(nodePasswordFile)
		replaced := got != strings.TrimSpace(c.found)
		if err != nil || replaced != c.replaced || replaced && len(got) != 32 || i.Kubelet().PasswordLost() != c.lost {
			t.Errorf("%+v: the password is %q (%v), and lost is %t", c, got, err, i.Kubelet().PasswordLost())
		}
	}
}

func TestCompressedSnapshotIsRestoredUnzipped(t *testing.T) {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	f, _ := w.Create("prole-backup-pi-1")
	if _, err := f.Write([]byte("etcd's data")); errors.Join(err, w.Close()) != nil {
		t.Fatal(err)
	}
	i := newInstall(t)
	put(t, i, DefaultDataDir+"/prole-restore/prole-backup-pi-1.zip", archive.String(), 0)
	var file, content string
	i.Run = func(_ context.Context, _ string, args ...string) ([]byte, error) {
		_, file, _ = strings.Cut(args[len(args)-1], "=")
		content = i.readLine(file)
		put(t, i, serverDir+"/db/etcd/member/wal", "", 0)
		return nil, nil
	}
	err := i.Etcd().Restore(t.Context(), i.Scratch("restore"), time.Now())
	if err != nil || content != "etcd's data" || strings.HasSuffix(file, ".zip") || i.exists(file) {
		t.Errorf("k3s was given %s, with %q (%v)", file, content, err)
	}
}
