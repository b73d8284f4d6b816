// Package project opens the three files that define a cluster on the operator's
// computer: the config, and beside it the cluster key and the lock.
package project

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

const (
	DefaultConfig = "prole.yaml"
	KeyFile       = "prole.key"
	// OperatorFile takes the key's place for a further administrator.
	OperatorFile = "prole-operator.pem"
)

type Project struct {
	ConfigPath string
	Config     *config.Config
	// Key is nil where OpenToOperate has found OperatorFile in its place.
	Key  *trust.ClusterKey
	Lock *lock.Lock

	// unsavedConfig and unsavedKey are what Start made up, until Save writes it.
	unsavedConfig []byte
	unsavedKey    bool
}

func Open(configPath string) (*Project, error) { return existing(Start(configPath, nil)) }

func existing(p *Project, err error) (*Project, error) {
	if err == nil && p.unsavedKey {
		return nil, hint.With(fmt.Errorf("%s does not exist", p.KeyPath()),
			"run this where the images were built, or name that directory's config with --config")
	}
	return p, err
}

// Start is Open for a project that may be new. It makes up a missing key and,
// if starter is given, the config. Nothing is written before Save.
func Start(configPath string, starter *config.Starter) (p *Project, err error) {
	p = &Project{ConfigPath: configPath}
	if starter == nil {
		p.Config, err = config.Load(configPath)
	} else {
		p.unsavedConfig = config.Template(*starter)
		p.Config, err = config.Parse(p.unsavedConfig, configPath)
	}
	if err != nil {
		return nil, err
	}
	p.Lock, err = lock.Load(p.beside(lock.FileName))
	if err != nil {
		return nil, err
	}
	return p, p.readKey()
}

func (p *Project) KeyPath() string { return p.beside(KeyFile) }

// Files lists the project's own files, whether or not they exist yet.
func (p *Project) Files() []string {
	return []string{p.ConfigPath, p.KeyPath(), p.Lock.Path(), p.beside(config.SchemaFile), p.beside(ignoreFile)}
}

func (p *Project) beside(name string) string { return filepath.Join(filepath.Dir(p.ConfigPath), name) }

func (p *Project) readKey() error {
	// Images of a new key would form a second cluster, and could never join the first.
	const restore = "restore the cluster's own %s from your backup; or, to start a separate cluster, delete %s"
	path := p.KeyPath()
	data, err := os.ReadFile(path)
	p.unsavedKey = errors.Is(err, fs.ErrNotExist) && !exists(path)
	switch {
	case p.unsavedKey && p.Lock.Key != "":
		return hint.With(fmt.Errorf("%s is missing, but %s was made with the key %s", path, p.Lock.Path(), p.Lock.Key),
			restore, KeyFile, p.Lock.Path())
	case p.unsavedKey:
		p.Key, err = trust.NewClusterKey()
		return err
	case err != nil:
		return fmt.Errorf("read the cluster key: %w", err)
	}
	p.Key, err = trust.ParseClusterKey(data)
	if err != nil {
		return hint.With(fmt.Errorf("read %s: %w", path, err), "restore it from your backup")
	}
	if have := p.Key.Fingerprint(); p.Lock.Key != "" && have != p.Lock.Key {
		err := fmt.Errorf("%s is the key %s, but %s was made with the key %s", path, have, p.Lock.Path(), p.Lock.Key)
		return hint.With(err, restore, KeyFile, p.Lock.Path())
	}
	return nil
}

// exists counts a dangling symlink, whose target may only be unmounted.
func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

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

// Save writes the lock and whatever Start made up, and tells log of each new
// file. If another process has made the key meanwhile, Key becomes that one.
// outputs are the images or bundles that are about to be written.
func (p *Project) Save(log io.Writer, outputs ...string) error {
	if p.unsavedConfig != nil {
		switch err := WriteConfig(p.ConfigPath, p.unsavedConfig); {
		case err == nil:
			fmt.Fprintf(log, "Wrote %s, with the user %s. Edit it to suit your cluster.\n",
				p.ConfigPath, p.Config.User.Name)
		case !errors.Is(err, fs.ErrExist):
			return err
		}
		p.unsavedConfig = nil
	}
	p.IgnoreSecrets(log, outputs...)
	if p.unsavedKey {
		switch err := create(p.KeyPath(), p.Key.PEM(), 0o600); {
		case err == nil:
			fmt.Fprintf(log, "Created the cluster key %s. Back it up and keep it out of version control: "+
				"every later image needs it.\n", p.KeyPath())
		case !errors.Is(err, fs.ErrExist):
			return err
		}
		if err := p.readKey(); err != nil {
			return err
		}
	}
	p.Lock.Key = p.Key.Fingerprint()
	return p.Lock.Save()
}

// WriteConfig writes a new config and the schema that it names. If the config
// exists, it is left alone and the error is fs.ErrExist.
func WriteConfig(path string, content []byte) error {
	if err := create(path, content, 0o644); err != nil {
		return err
	}
	err := create(filepath.Join(filepath.Dir(path), config.SchemaFile), config.Schema(), 0o644)
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	return err
}

// create makes path appear whole, and never replaces a file.
func create(path string, data []byte, perm fs.FileMode) error {
	f, err := atomicfile.Create(path, perm)
	if err != nil {
		return err
	}
	defer f.Discard()
	_, err = f.Write(data)
	if err := cmp.Or(err, f.Sync()); err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	// A link, unlike a rename, fails if the name is taken.
	switch err := os.Link(f.Name(), path); {
	case err == nil:
		return atomicfile.SyncDir(filepath.Dir(path))
	case exists(path):
		return fmt.Errorf("write %s: %w", path, fs.ErrExist)
	}
	return f.Commit() // the filesystem has no links
}
