package lock

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"github.com/gofrs/flock"
)

// exclude waits until no other process is saving the lock at path. It locks the
// directory, since the file is replaced and a second file would litter the project.
func exclude(path string) (release func(), err error) {
	dir, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(dir); err != nil {
		return nil, err
	}
	if runtime.GOOS != "windows" {
		if l := flock.New(dir, flock.SetFlag(os.O_RDONLY)); l.Lock() == nil {
			return func() { _ = l.Unlock() }, nil
		}
	}
	// Windows and NFS cannot lock a directory.
	l := flock.New(filepath.Join(os.TempDir(), fmt.Sprintf("prole-image-%.8x.lock", sha256.Sum256([]byte(dir)))))
	if err := l.Lock(); err != nil {
		return nil, err
	}
	return func() { _ = l.Unlock() }, nil
}
