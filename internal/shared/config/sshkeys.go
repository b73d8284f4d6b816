package config

import (
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/lib/yamldoc"
)

// SSHKeys are lines of authorized_keys. In prole.yaml an item may also be {file: PATH} or {env: NAME}, for any number.
type SSHKeys []string

// sshKeys shows no text in a fault, since it may be a private key.
func (l *loader) sshKeys(list *yaml.Node, section string) (keys SSHKeys) {
	if yamldoc.IsNull(list) {
		return nil
	}
	seen := map[string]bool{}
	for i, n := range items(list) {
		key := item(section, i)
		l.lines[key] = n.Line
		for _, line := range l.sshKeyItem(yamldoc.Resolve(n), key) {
			if !seen[line] {
				seen[line], keys = true, append(keys, line)
			}
		}
	}
	return keys
}

func (l *loader) sshKeyItem(n *yaml.Node, key string) []string {
	const fix = "give a public key's one line, or its file as {file: ~/.ssh/id_ed25519.pub}; `ssh-keygen` makes one"
	var content string
	switch from, name := reference(n); {
	case !l.literal(n, key):
		return nil
	case yamldoc.IsNull(n):
		l.refuse(key, "is an empty list item", "fill it in or remove it")
		return nil
	case n.Kind == yaml.ScalarNode:
		line := strings.TrimSpace(n.Value)
		if problem := sshKeyProblem(line); problem != "" && l.purpose != toOperate {
			l.refuse(key, problem, fix)
		}
		return []string{line}
	case from == "file" && name != "" && l.purpose != toOperate:
		if !l.absent(key, name) {
			content = l.secretFile(key, name, false)
		}
	default:
		content = l.secret(n, key, true)
	}
	if !Secret(content).Known() {
		return nil
	}
	keys, err := ParseSSHKeys([]byte(content))
	if err != nil {
		_, name := reference(n)
		l.refuse(key, quote(name)+" "+err.Error(), cmp.Or(hint.Next(err), fix))
	}
	return keys
}

// ParseSSHKeys reads a .pub file, or several keys as in authorized_keys. Its error continues the file's name, and
// shows none of the text.
func ParseSSHKeys(data []byte) (keys []string, err error) {
	content := text.Plain(data)
	switch {
	case isPrivateKey(content):
		return nil, hint.With(errors.New(privateKey), "name its public half, whose file ends in .pub")
	case strings.Contains(content, "BEGIN SSH2 PUBLIC KEY"):
		return nil, hint.With(errors.New("is in the format of RFC 4716, as PuTTY saves it"),
			"convert it with `ssh-keygen -i -f FILE`")
	}
	for i, line := range strings.Split(content, "\n") {
		if line = strings.TrimSpace(line); line == "" || line[0] == '#' {
			continue
		}
		if problem := sshKeyProblem(line); problem != "" {
			return nil, fmt.Errorf("has a line %d that %s", i+1, problem)
		}
		keys = append(keys, line)
	}
	if keys == nil {
		return nil, errors.New("holds no key")
	}
	return keys, nil
}

const privateKey = "is a private key, which must never go into an image"

func isPrivateKey(content string) bool {
	return strings.Contains(content, "PRIVATE KEY") || strings.HasPrefix(content, "PuTTY-User-Key-File")
}

type LocalKey struct {
	// File is the path of the .pub file.
	File string
	Key  string
}

// LocalSSHKeys returns the usable public keys in home's .ssh directory, in the
// order of their file names. It opens no private key.
func LocalSSHKeys(home string) []LocalKey {
	dir := filepath.Join(home, ".ssh")
	entries, _ := os.ReadDir(dir) // without the directory there are simply no keys
	var keys []LocalKey
	seen := map[string]bool{}
	for _, e := range entries {
		if !strings.HasSuffix(e.Name(), ".pub") {
			continue
		}
		file := filepath.Join(dir, e.Name())
		data, err := text.ReadLimited(file, maxFileSize)
		if key := strings.TrimSpace(text.Plain(data)); err == nil && sshKeyProblem(key) == "" && !seen[key] {
			seen[key] = true
			keys = append(keys, LocalKey{file, key})
		}
	}
	return keys
}

// sshKeyProblem says why line cannot go into authorized_keys, without showing
// it, or returns "". It checks the framing by hand to keep an SSH library out of the node's binary.
func sshKeyProblem(line string) string {
	if isPrivateKey(line) {
		return privateKey
	}
	if strings.Contains(line, "\n") || strings.ContainsFunc(line, notText) {
		return "is not a single line of text"
	}
	// Options may stand before the key's type.
	words := strings.Fields(line)
	for i, kind := range words {
		if parts := sshKeyParts(kind); parts > 0 {
			if i+1 == len(words) || !wellFramed(words[i+1], kind, parts) {
				return "is a public key that is cut short or damaged"
			}
			return ""
		}
	}
	return "is not an Ed25519, ECDSA or RSA public key"
}

// sshKeyParts is the number of length-prefixed strings in a key of this type.
func sshKeyParts(kind string) int {
	switch kind {
	case "ssh-ed25519":
		return 2
	case "ssh-rsa", "ecdsa-sha2-nistp256", "ecdsa-sha2-nistp384", "ecdsa-sha2-nistp521", "sk-ssh-ed25519@openssh.com":
		return 3
	case "sk-ecdsa-sha2-nistp256@openssh.com":
		return 4
	}
	return 0
}

func wellFramed(encoded, kind string, parts int) bool {
	blob, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		return false
	}
	for i := range parts {
		if len(blob) < 4 || int64(binary.BigEndian.Uint32(blob)) > int64(len(blob)-4) {
			return false
		}
		end := 4 + binary.BigEndian.Uint32(blob)
		if i == 0 && string(blob[4:end]) != kind {
			return false
		}
		blob = blob[end:]
	}
	return len(blob) == 0
}
