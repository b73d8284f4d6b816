package revision

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/filesum"
)

// Digest names a file by the SHA-256 of its content.
type Digest string

// Sum returns the digest of data.
func Sum(data []byte) Digest { return Digest(fmt.Sprintf("%x", sha256.Sum256(data))) }

var digestShape = regexp.MustCompile(`^[0-9a-f]{64}$`)

// Store is a directory of files that are named by their digests.
type Store string

// Path is where a file is. No text leads out of the directory.
func (s Store) Path(d Digest) string {
	if !digestShape.MatchString(string(d)) {
		d = "no-digest"
	}
	return filepath.Join(string(s), string(d))
}

// Lacks returns those of the files that are not there.
func (s Store) Lacks(digests ...Digest) []Digest {
	return slices.DeleteFunc(slices.Clone(digests), func(d Digest) bool {
		_, err := os.Stat(s.Path(d))
		return err == nil
	})
}

// Put keeps what r yields, if that has the digest.
func (s Store) Put(d Digest, r io.Reader) error {
	if err := atomicfile.MkdirAll(string(s), 0o700); err != nil {
		return err
	}
	f, err := atomicfile.Create(s.Path(d), 0o600)
	if err != nil {
		return err
	}
	defer f.Discard()
	if got, err := filesum.Read(io.TeeReader(r, f)); err != nil {
		return err
	} else if Digest(got) != d {
		return fmt.Errorf("the file %.12s has arrived damaged", d)
	}
	return f.Commit()
}

// Prune deletes the files that none of the revisions needs. It keeps the last day's, which `apply` may yet use.
func (s Store) Prune(revisions ...Digest) {
	keep := slices.Clone(revisions)
	for _, d := range revisions {
		if r, err := s.Read(d); err == nil {
			keep = append(keep, r.Needs("", true)...)
		}
	}
	entries, _ := os.ReadDir(string(s)) // what is missed now goes next time
	for _, e := range entries {
		info, err := e.Info()
		if err == nil && time.Since(info.ModTime()) > 24*time.Hour && !slices.Contains(keep, Digest(e.Name())) {
			_ = os.Remove(filepath.Join(string(s), e.Name()))
		}
	}
}
