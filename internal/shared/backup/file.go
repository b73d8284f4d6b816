package backup

import (
	"errors"
	"fmt"
	"io"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/shared/backup/seal"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Save encrypts what write yields into path. The file appears only once it has been read back whole.
func Save(path string, to seal.Lock, clusterID string, write func(io.Writer) error) (Header, error) {
	f, err := atomicfile.Create(path, 0o600)
	if err != nil {
		return Header{}, err
	}
	defer f.Discard()
	if err := to.Seal(f, write); err != nil {
		return Header{}, err
	}
	if err := f.Sync(); err != nil {
		return Header{}, err
	}
	header, identity, err := ReadFile(f.Name(), to.Check)
	if err == nil && identity.ID() != clusterID {
		err = errors.New("it is of another cluster")
	}
	if err != nil {
		return Header{}, fmt.Errorf("verify the backup: %w", err)
	}
	return header, f.Commit()
}

// ReadFile decrypts and checks all of a file, and keeps none of its datastore.
func ReadFile(path string, key seal.Key) (Header, *trust.Identity, error) {
	content, err := key.Open(path)
	if err != nil {
		return Header{}, nil, err
	}
	defer content.Close()
	return Read(content, "")
}
