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
	"github.com/prole-image/prole-image/internal/shared/config"
)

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
