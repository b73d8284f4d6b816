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

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// DeployKeyFile is the SSH key that build makes for Flux, where the config gives none.
const DeployKeyFile = "prole-deploy.key"

// DeployKeyPath is where that key is kept.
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
