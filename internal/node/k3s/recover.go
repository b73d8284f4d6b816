package k3s

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
)

// original is where etcd's files are kept, untouched, from the moment that a recovery begins.
func (a Aside) original() string { return filepath.Join(a.Dir(), "etcd-before-recover") }

// Recover makes this server the one member of its etcd, at the address in k3s's config, which must name no other
// server. k3s must be stopped. It works on a copy, so after an interruption it is called again with the same aside.
func (e Etcd) Recover(ctx context.Context, aside Aside) error {
	live, original := e.in.path(serverDir, "db/etcd"), aside.original()
	_, err := os.Stat(original)
	if errors.Is(err, fs.ErrNotExist) {
		err = atomicfile.MkdirAll(aside.Dir(), 0o700)
		if err == nil {
			err = atomicfile.Rename(live, original)
		}
	}
	if err != nil {
		return err
	}
	if err := e.dropCopy(); err != nil {
		return err
	}
	// The whole directory is needed: the log may have entries that the database lacks.
	if err := filepath.WalkDir(original, func(file string, d fs.DirEntry, err error) error {
		switch to := live + file[len(original):]; {
		case err != nil:
			return err
		case d.IsDir():
			return atomicfile.MkdirAll(to, 0o700)
		// The failed recovery of another server may have told this member that it was removed.
		case d.Type().IsRegular() && d.Name() != "tombstone":
			return copyFile(file, to, 0o600)
		}
		return nil
	}); err != nil {
		return err
	}
	before, err := e.readWAL()
	if err != nil {
		return err
	}
	if err := before.commitAll(); err != nil {
		return err
	}
	if err := e.reset(ctx); err != nil {
		return err
	}
	// k3s also ends without an error at a signal. A member that has become the leader has begun a new term.
	if after, err := e.readWAL(); err != nil || before.term > 0 && after.term <= before.term {
		return cmp.Or(err, errors.New("k3s has ended before etcd was reset"))
	}
	return syncFile(filepath.Join(live, "name"))
}

// UndoRecover puts etcd's files back as they were. It can be repeated.
func (e Etcd) UndoRecover(aside Aside) error {
	if _, err := os.Stat(aside.original()); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if err := e.dropCopy(); err != nil {
		return err
	}
	return atomicfile.Rename(aside.original(), e.in.path(serverDir, "db/etcd"))
}

// dropCopy removes what an earlier try has left.
func (e Etcd) dropCopy() error {
	return errors.Join(
		os.RemoveAll(e.in.path(serverDir, "db/etcd")), os.RemoveAll(e.in.path(serverDir, "db/reset-flag")))
}
