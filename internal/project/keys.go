package project

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// NextKeyPath is where a new cluster key waits until the cluster has taken it.
func (p *Project) NextKeyPath() string { return p.KeyPath() + ".new" }

// NextKey returns the key that is to replace old's.
// It is kept before any node hears of it, and an interrupted run gets the same again.
func (p *Project) NextKey(old *trust.Credential) (*trust.ClusterKey, error) {
	key, err := old.NextKey()
	if err != nil {
		return nil, err
	}
	if err := create(p.NextKeyPath(), key.PEM(), 0o600); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	return ReadKey(p.NextKeyPath())
}

func ReadKey(path string) (*trust.ClusterKey, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	key, err := trust.ParseClusterKey(data)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	return key, nil
}

// UseKey makes key the project's. It returns where the old one now is, if there was one.
func (p *Project) UseKey(key *trust.ClusterKey) (retired string, err error) {
	if old, err := os.ReadFile(p.KeyPath()); err == nil && string(old) != string(key.PEM()) {
		retired = fmt.Sprintf("%s.before-%.8s", p.KeyPath(), key.Fingerprint())
		if _, err := atomicfile.Write(retired, old, 0o600); err != nil {
			return "", err
		}
	}
	if _, err := atomicfile.Write(p.KeyPath(), key.PEM(), 0o600); err != nil {
		return "", err
	}
	// Their credentials have ended with the old key, and their names are free.
	for name, id := range p.Lock.Operators {
		if id != lock.Revoked && p.Lock.Key != key.Fingerprint() {
			delete(p.Lock.Operators, name)
		}
	}
	p.Key, p.Lock.Key = key, key.Fingerprint()
	if err := p.Lock.Save(); err != nil {
		return "", err
	}
	if next, err := ReadKey(p.NextKeyPath()); err == nil && next.Fingerprint() == key.Fingerprint() {
		return retired, os.Remove(p.NextKeyPath())
	}
	return retired, nil
}

// WriteCredential writes an operator's credential to a file that must not exist.
func WriteCredential(path string, cred *trust.Credential) error {
	return create(path, cred.PEM(), 0o600)
}

// DeployKeyFile is the SSH key that build makes for Flux, where the config gives none.
const DeployKeyFile = "prole-deploy.key"

func (p *Project) DeployKeyPath() string { return p.beside(DeployKeyFile) }

// DeployKey returns that key in PEM. If there is none it makes one, and, if it is to keep that, tells log.
func (p *Project) DeployKey(keep bool, log io.Writer) ([]byte, error) {
	path := p.DeployKeyPath()
	if !exists(path) {
		// A second key would replace the one that the repository knows.
		if p.Key == nil && p.Lock.Key != "" {
			return nil, hint.With(fmt.Errorf("%s does not exist", path),
				"copy it from the administrator who holds the cluster key")
		}
		_, key, err := ed25519.GenerateKey(nil)
		if err != nil {
			return nil, err
		}
		der, err := x509.MarshalPKCS8PrivateKey(key)
		text := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})
		if err != nil || !keep {
			return text, err
		}
		if err := create(path, text, 0o600); err == nil {
			fmt.Fprintf(log, "Created Flux's deploy key %s. Keep it out of version control.\n", path)
		} else if !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
	}
	return os.ReadFile(path)
}
