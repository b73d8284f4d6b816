// Package tarball reads and writes a gzipped tar file whose first entry is JSON that
// describes the rest. Backups and the bundles for running machines are such files.
package tarball

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
)

const maxHeader = 32 << 20

// Writer keeps its first error, which Close returns.
type Writer struct {
	z   *gzip.Writer
	tar *tar.Writer
	err error
}

// NewWriter begins a file with its header, under a name.
func NewWriter[Header any](w io.Writer, name string, header Header) *Writer {
	z, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // the level is valid
	p := &Writer{z: z, tar: tar.NewWriter(z)}
	var text []byte
	text, p.err = json.MarshalIndent(header, "", " ")
	p.Bytes(name, text, 0o600)
	return p
}

func (p *Writer) add(name string, size int64, mode fs.FileMode, r io.Reader) {
	if p.err == nil {
		p.err = p.tar.WriteHeader(&tar.Header{Name: name, Size: size, Mode: int64(mode.Perm())})
	}
	if p.err == nil {
		_, p.err = io.Copy(p.tar, r)
	}
}

func (p *Writer) Bytes(name string, data []byte, mode fs.FileMode) {
	p.add(name, int64(len(data)), mode, bytes.NewReader(data))
}

// Local adds a local file, or all the regular files under a local directory.
func (p *Writer) Local(name, local string) {
	local, err := filepath.EvalSymlinks(local)
	if err == nil {
		err = filepath.WalkDir(local, func(file string, d fs.DirEntry, err error) error {
			if err != nil || !d.Type().IsRegular() {
				return err
			}
			f, err := os.Open(file)
			if errors.Is(err, fs.ErrNotExist) {
				return nil // deleted since the directory was read
			} else if err != nil {
				return err
			}
			defer f.Close()
			info, err := f.Stat()
			if err == nil {
				p.add(path.Join(name, filepath.ToSlash(file[len(local):])), info.Size(), 0o600, f)
			}
			return err
		})
	}
	p.err = errors.Join(p.err, err)
}

// Close ends the file. After an error it is left without its end, so that no reader takes it.
func (p *Writer) Close() error {
	if p.err != nil {
		return p.err
	}
	return errors.Join(p.tar.Close(), p.z.Close())
}

// Read reads a file to its very end, where the checksum is.
// It unpacks into dir, unless that is "", and returns the names.
func Read[Header any](r io.Reader, name, dir string) (header Header, names []string, err error) {
	z, err := gzip.NewReader(r)
	if err != nil {
		return header, nil, err
	}
	entries := tar.NewReader(z)
	if first, err := entries.Next(); err != nil {
		return header, nil, err
	} else if first.Name != name {
		return header, nil, fmt.Errorf("it does not begin with %s", name)
	}
	if err := json.NewDecoder(io.LimitReader(entries, maxHeader)).Decode(&header); err != nil {
		return header, nil, fmt.Errorf("read %s: %w", name, err)
	}
	for {
		entry, err := entries.Next()
		switch {
		case errors.Is(err, io.EOF):
			_, err = io.Copy(io.Discard, z)
			return header, names, err
		case err != nil:
		case entry.Typeflag != tar.TypeReg || !fs.ValidPath(entry.Name) || !filepath.IsLocal(entry.Name):
			err = fmt.Errorf("its entry %.80q is not a plain file", entry.Name)
		case dir != "":
			err = atomicfile.Copy(filepath.Join(dir, entry.Name), entries, 0o600)
		}
		if err != nil {
			return header, nil, err
		}
		names = append(names, entry.Name)
	}
}
