package project

import (
	"fmt"
	"os"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// OpenKeyless reads the config, as config.LoadOutline does, and the lock.
func OpenKeyless(configPath string) (p *Project, err error) {
	p = &Project{ConfigPath: configPath}
	p.Config, err = config.LoadOutline(configPath)
	if err != nil {
		return nil, err
	}
	p.Lock, err = lock.Load(p.beside(lock.FileName))
	return p, err
}

// OpenToOperate is OpenKeyless with an operator's credential: the cluster key's own, or else that in OperatorFile.
func OpenToOperate(configPath string) (*Project, *trust.Credential, error) {
	p, err := OpenKeyless(configPath)
	if err != nil {
		return nil, nil, err
	}
	path := p.beside(OperatorFile)
	if exists(p.KeyPath()) || !exists(path) {
		if _, err := existing(p, p.readKey()); err != nil {
			return nil, nil, err
		}
		cred, err := p.Key.OperatorCredential()
		return p, cred, err
	}
	const ask = "ask the holder of the cluster key for a new one, from `prole-image operator add`"
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, nil, err
	}
	switch cred, err := trust.ParseCredential(data); {
	case err != nil:
		return nil, nil, hint.With(fmt.Errorf("read %s: %w", path, err), ask)
	case cred.Kind != trust.KindOperator:
		return nil, nil, hint.With(fmt.Errorf("%s is not an operator's credential", path), ask)
	case p.Lock.Key != "" && cred.KeyFingerprint() != p.Lock.Key:
		err := fmt.Errorf("%s stems from another cluster key than %s names", path, p.Lock.Path())
		return nil, nil, hint.With(err, ask)
	default:
		return p, cred, nil
	}
}

// NeedKey fails for an operator who does not hold the cluster key.
func (p *Project) NeedKey() error {
	if p.Key == nil {
		return hint.With(fmt.Errorf("this needs the cluster key, and %s does not exist", p.KeyPath()),
			"ask the administrator who holds it")
	}
	return nil
}
