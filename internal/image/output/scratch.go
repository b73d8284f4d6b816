package output

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gofrs/flock"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
)

const lockName = "lock"

// scratch is a hidden directory beside the output that holds all unfinished
// files. It is locked while its build lives, which tells it from a killed build's.
type scratch struct {
	output, dir string
	lock        *flock.Flock
}

func newScratch(output string) (*scratch, error) {
	parent, prefix := filepath.Dir(output), "."+filepath.Base(output)+".unfinished-"
	sweep(parent, prefix)
	dir, err := os.MkdirTemp(parent, prefix+"*")
	if err != nil {
		return nil, err
	}
	s := &scratch{output, dir, flock.New(filepath.Join(dir, lockName))}
	// Where locks do not work, no sweep gets one either, and so none removes anything.
	_, _ = s.lock.TryLock()
	return s, nil
}

// sweep removes the scratch directories of dead builds, as far as it can.
func sweep(parent, prefix string) {
	entries, _ := os.ReadDir(parent)
	for _, e := range entries {
		number, ok := strings.CutPrefix(e.Name(), prefix)
		if !ok || !e.IsDir() || strings.Trim(number, "0123456789") != "" {
			continue
		}
		dir := filepath.Join(parent, e.Name())
		// A build that has made nothing but its lock file may not hold the lock yet.
		if files, _ := os.ReadDir(dir); len(files) < 2 {
			continue
		}
		s := scratch{dir: dir, lock: flock.New(filepath.Join(dir, lockName), flock.SetFlag(os.O_RDWR))}
		if dead, _ := s.lock.TryLock(); dead {
			s.remove()
		}
	}
}

func (s *scratch) remove() {
	_ = s.lock.Close() // first, as Windows removes no open file
	_ = os.RemoveAll(s.dir)
}

func (s *scratch) create(name string) (*os.File, error) {
	return os.OpenFile(filepath.Join(s.dir, name), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
}

// publish gives the synced file image the output's name, and puts the side
// files, keyed by suffix, next to it. Several names cannot change at once, so the
// old side files step aside first: a power cut may leave an image without a block
// map, which is only slower to flash, but never with another image's.
func (s *scratch) publish(ctx context.Context, image string, sides map[string][]byte) error {
	staged := func(suffix string) string { return filepath.Join(s.dir, "new"+suffix) }
	aside := func(suffix string) string { return filepath.Join(s.dir, "old"+suffix) }
	for suffix, data := range sides {
		if _, err := atomicfile.Write(staged(suffix), data, 0o600); err != nil {
			return err
		}
	}
	if err := context.Cause(ctx); err != nil {
		return err
	}
	var moved []string
	var err error
	suffixes := slices.Sorted(maps.Keys(sides))
	for _, suffix := range suffixes {
		if failed := os.Rename(s.output+suffix, aside(suffix)); failed == nil {
			moved = append(moved, suffix)
		} else if !errors.Is(failed, fs.ErrNotExist) {
			err = failed
		}
	}
	if err == nil {
		err = atomicfile.Rename(image, s.output)
	}
	from := staged
	if _, gone := os.Lstat(image); err != nil && gone == nil {
		from, suffixes = aside, moved // the old image is still in place
	}
	for _, suffix := range suffixes {
		err = errors.Join(err, atomicfile.Rename(from(suffix), s.output+suffix))
	}
	return err
}
