package addons

import (
	"bytes"
	"crypto/ed25519"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"

	"github.com/prole-image/prole-image/internal/project"
)

func newKey(t *testing.T) (ed25519.PrivateKey, ssh.Signer) {
	_, key, err := ed25519.GenerateKey(nil)
	must(t, err)
	signer, err := ssh.NewSignerFromKey(key)
	must(t, err)
	return key, signer
}

// gitHost answers SSH on loopback until it is closed.
func gitHost(t *testing.T, key ssh.Signer) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { listener.Close() })
	config := &ssh.ServerConfig{NoClientAuth: true}
	config.AddHostKey(key)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_, _, _, _ = ssh.NewServerConn(conn, config)
			conn.Close()
		}
	}()
	return listener
}

func (r rendered) login(t *testing.T) map[string][]byte {
	var secret struct{ Data map[string][]byte }
	must(t, json.Unmarshal([]byte(r.bodies["Secret flux-system/flux-system"]), &secret))
	return secret.Data
}

func TestKeysAreMadeAndScannedOnce(t *testing.T) {
	_, hostKey := newKey(t)
	host := gitHost(t, hostKey)
	w := newWorkspace(t, fmt.Sprintf("addons: {flux: {url: 'ssh://git@%s/fleet'}}", host.Addr()))
	keyPath := filepath.Join(w.dir, project.DeployKeyFile)
	w.render(Options{DryRun: true})
	if _, err := os.Stat(keyPath); err == nil {
		t.Error("a dry run has kept a key")
	}

	first := w.render(Options{})
	login, line := first.login(t), knownhosts.Line([]string{host.Addr().String()}, hostKey.PublicKey())
	if string(login["known_hosts"]) != line+"\n" || string(login["identity"]) != w.read(project.DeployKeyFile) {
		t.Errorf("the Secret has another deploy key, or the hosts %s", login["known_hosts"])
	}
	wantContains(t, w.log.String(), "ssh-ed25519 ", string(login["identity.pub"]),
		ssh.FingerprintSHA256(hostKey.PublicKey()))
	wantContains(t, w.read("prole.lock"), line)
	if info, err := os.Stat(keyPath); err != nil || runtime.GOOS != "windows" && info.Mode().Perm() != 0o600 ||
		strings.Contains(w.log.String(), "PRIVATE") {
		t.Errorf("the key is not kept to its owner: %v", err)
	}

	host.Close()
	if !bytes.Equal(w.render(Options{Update: true}).Bundle, first.Bundle) {
		t.Error("a later build has other keys")
	}
	w.write("prole.lock", "version: 1")
	w.wantError("for its host key", "known-hosts")
}

func TestKeysFromTheConfig(t *testing.T) {
	key, signer := newKey(t)
	w := newWorkspace(t, "")
	configure := func(host, keyText string) {
		line := knownhosts.Line([]string{host}, signer.PublicKey())
		const flux = "addons: {flux: {url: 'git@git.invalid:fleet', deploy-key: {file: key}, known-hosts: %q}}"
		w.write("prole.yaml", fmt.Sprintf(flux, line))
		w.write("key", keyText)
	}
	locked, err := ssh.MarshalPrivateKeyWithPassphrase(key, "", []byte("hunter2"))
	must(t, err)
	configure("other.invalid", string(pem.EncodeToMemory(locked)))
	w.wantError("deploy-key: has a passphrase", "known-hosts: has no line for git.invalid")
	configure("*.invalid", string(ssh.MarshalAuthorizedKey(signer.PublicKey())))
	w.wantError("deploy-key: is not a private SSH key")

	open, err := ssh.MarshalPrivateKey(key, "")
	must(t, err)
	text := string(pem.EncodeToMemory(open))
	configure(knownhosts.HashHostname("git.invalid"), strings.ReplaceAll(text, "\n", "\r\n"))
	r := w.render(Options{})
	if string(r.login(t)["identity"]) != text {
		t.Error("the Secret has another key")
	}
	wantContains(t, r.bodies["GitRepository flux-system/flux-system"], `"url":"ssh://git@git.invalid/fleet"`,
		`"secretRef":{"name":"flux-system"}`)
}
