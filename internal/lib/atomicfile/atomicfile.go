// Package atomicfile writes files so that a power cut leaves the old content or
// the new, never a mixture: write, sync, rename, sync the directory.
package atomicfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// Interrupt, when a test sets it, is called before and after each rename that
// publishes a file. An error from it abandons the write there, as a power cut would.
var Interrupt func(path string) error

// File is a file that appears under its name only when it is committed.
type File struct {
	*os.File
	path string
}

// Create starts a file that will replace path. The caller defers Discard.
func Create(path string, perm fs.FileMode) (*File, error) {
	f, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".tmp*")
	if err != nil {
		return nil, fmt.Errorf("create %s: %w", path, hint.Cause(err))
	}
	// FAT has no modes and says so with EPERM; the file then has the mount's.
	if err := f.Chmod(perm); err != nil && !errors.Is(err, fs.ErrPermission) {
		(&File{File: f}).Discard()
		return nil, fmt.Errorf("create %s: %w", path, hint.Cause(err))
	}
	return &File{File: f, path: path}, nil
}

// Commit makes the content durable and gives it its name.
func (f *File) Commit() error {
	if err := errors.Join(f.Sync(), f.Close()); err != nil {
		return fmt.Errorf("write %s: %w", f.path, hint.Cause(err))
	}
	return Rename(f.Name(), f.path)
}

// Discard removes an uncommitted file. After Commit it does nothing.
func (f *File) Discard() {
	_ = f.Close()
	_ = os.Remove(f.Name())
}

// Rename moves a file or directory and makes the move durable.
func Rename(from, to string) error {
	if err := interrupted(to); err != nil {
		return err
	}
	if err := os.Rename(from, to); err != nil {
		return err
	}
	if err := SyncDir(filepath.Dir(to)); err != nil {
		return err
	}
	return interrupted(to)
}

// Move moves a small private file, from one mount to another if need be. The
// copy is durable before the original goes. A file that is not there is no error.
func Move(from, to string) error {
	data, err := os.ReadFile(from)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if _, err := Write(to, data, 0o600); err != nil {
		return err
	}
	if err := os.Remove(from); err != nil {
		return err
	}
	return SyncDir(filepath.Dir(from))
}

// Copy replaces path with what r yields, creating missing parents with mode 0755.
func Copy(path string, r io.Reader, perm fs.FileMode) error {
	if err := MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	f, err := Create(path, perm)
	if err != nil {
		return err
	}
	defer f.Discard()
	if _, err := io.Copy(f.File, r); err != nil {
		return fmt.Errorf("write %s: %w", path, hint.Cause(err))
	}
	return f.Commit()
}

// Write makes path hold data, and reports whether that changed it. A file that
// already holds data is not touched, which spares an SD card.
func Write(path string, data []byte, perm fs.FileMode) (changed bool, err error) {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, data) {
		return false, nil
	}
	return true, Copy(path, bytes.NewReader(data), perm)
}

// MkdirAll is os.MkdirAll with each new entry made durable. Only the last
// directory gets perm; parents get 0755.
func MkdirAll(dir string, perm fs.FileMode) error {
	if info, err := os.Stat(dir); err == nil && info.IsDir() {
		return nil
	}
	parent := filepath.Dir(dir)
	if parent != dir {
		if err := MkdirAll(parent, 0o755); err != nil {
			return err
		}
	}
	if err := os.Mkdir(dir, perm); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return SyncDir(parent)
}

// SyncDir makes the entries of dir durable.
func SyncDir(dir string) error {
	if runtime.GOOS == "windows" {
		return nil // a directory cannot be opened for syncing there
	}
	d, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}

func interrupted(path string) error {
	if Interrupt == nil {
		return nil
	}
	return Interrupt(path)
}
