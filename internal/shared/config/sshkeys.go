package config

import (
	"encoding/base64"
	"encoding/binary"
	"os"
	"path/filepath"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/text"
)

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
	if strings.Contains(line, "PRIVATE KEY") || strings.HasPrefix(line, "PuTTY-User-Key-File") {
		return "is a private key, which must never go into an image"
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
