package k3s

import (
	"archive/zip"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

const (
	snapshotName = "etcd-snapshot"
	// resetTimeout ends a restore or a recovery that hangs.
	resetTimeout = 15 * time.Minute
)

// Scratch is a directory of ours beside k3s's data, so that a rename reaches from one to the other.
func (i Install) Scratch(name string) string { return i.path(DefaultDataDir, "prole-"+name) }

// asArgument is the reverse of path.
func (i Install) asArgument(local string) string {
	rel, _ := filepath.Rel(i.Root, local) // local is under Root
	return "/" + rel
}

// Copy copies the database, with its write-ahead log, into dir. k3s must be stopped.
func (s SQLite) Copy(dir string) error {
	db := s.in.path(serverDir, "db")
	return filepath.WalkDir(db, func(file string, d os.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		// The second has only the name that this machine would have in etcd, which another must not inherit.
		case file == filepath.Join(db, "snapshots"), file == filepath.Join(db, "etcd"):
			return filepath.SkipDir
		// SQLite makes its index of the log anew.
		case !d.Type().IsRegular(), d.Name() == "state.db-shm":
			return nil
		}
		return copyFile(file, filepath.Join(dir, file[len(db):]), 0o600)
	})
}

// Restore moves what Copy wrote into place. After an interruption it is called again.
func (s SQLite) Restore(dir string) error {
	entries, err := os.ReadDir(dir)
	if err := errors.Join(err, atomicfile.MkdirAll(s.in.path(serverDir, "db"), 0o700)); err != nil {
		return err
	}
	for _, e := range entries {
		if err := atomicfile.Rename(filepath.Join(dir, e.Name()), s.in.path(serverDir, "db", e.Name())); err != nil {
			return err
		}
	}
	return nil
}

// Restore makes this server the one member of an etcd that has the snapshot in dir.
// k3s's config and tokens must be in place, and name no other server.
func (e Etcd) Restore(ctx context.Context, dir string, now time.Time) error {
	snapshot, err := e.plainSnapshot(dir)
	defer os.RemoveAll(e.in.Scratch("unzipped"))
	if err != nil {
		return err
	}
	// What an earlier try has left would stop this one.
	replaced := []string{"db/etcd", "db/reset-flag", "tls", "cred"}
	if err := e.in.Aside(now).move(serverDir, "server", replaced); err != nil {
		return err
	}
	return e.reset(ctx, "--cluster-reset-restore-path="+e.in.asArgument(snapshot))
}

func (e Etcd) reset(ctx context.Context, flags ...string) error {
	ctx, cancel := context.WithTimeout(ctx, resetTimeout)
	defer cancel()
	// A config that sends snapshots to S3 would have k3s look for one there.
	args := append([]string{"server", "--cluster-reset", "--etcd-s3=false"}, flags...)
	_, err := e.in.Run(ctx, e.in.path(paths.K3sBinary), args...)
	switch {
	case err != nil:
		// It carries all of k3s's log, which ends with the cause.
		text := e.in.redact(err.Error())
		if _, fatal, ok := strings.Cut(text, "level=fatal msg="); ok {
			text = fatal + " (" + text + ")"
		}
		return errors.New("k3s has not reset etcd: " + text)
	case !e.Exists():
		return errors.New("k3s has ended without a datastore")
	}
	return nil
}

// plainSnapshot returns the one snapshot in dir, unzipped. A backup that `k3s etcd-snapshot` has
// made may hold a compressed one, which some releases of k3s cannot restore by its absolute path.
func (e Etcd) plainSnapshot(dir string) (string, error) {
	entries, err := os.ReadDir(dir)
	if err != nil || len(entries) != 1 {
		return "", fmt.Errorf("%s does not hold one snapshot", dir)
	}
	file := filepath.Join(dir, entries[0].Name())
	if filepath.Ext(file) != ".zip" {
		return file, nil
	}
	archive, err := zip.OpenReader(file)
	if err != nil {
		return "", fmt.Errorf("unzip %s: %w", file, err)
	}
	defer archive.Close()
	if len(archive.File) != 1 {
		return "", fmt.Errorf("%s does not hold one snapshot", file)
	}
	content, err := archive.File[0].Open()
	if err != nil {
		return "", fmt.Errorf("unzip %s: %w", file, err)
	}
	defer content.Close()
	plain := filepath.Join(e.in.Scratch("unzipped"), snapshotName)
	return plain, atomicfile.Copy(plain, content, 0o600)
}

// bootstrapKey begins the key under which k3s stores the cluster's secrets, once a new etcd is up.
const bootstrapKey = "/bootstrap/"

// Unfinished reports whether a first server's etcd exists, but lacks the cluster's secrets or the
// rest of its SQLite. k3s takes any etcd for a finished one, and refuses to start without the secrets.
func (e Etcd) Unfinished() bool {
	if !e.Exists() || e.in.SQLite().Exists() {
		return e.Exists()
	}
	// k3s too looks in this file, and not in the log. What cannot be read is left alone.
	db, err := os.ReadFile(e.in.path(serverDir, "db/etcd/member/snap/db"))
	return errors.Is(err, fs.ErrNotExist) || err == nil && !bytes.Contains(db, []byte(bootstrapKey))
}

// DropUnfinished moves it out of k3s's way.
// Only the last is kept, or a k3s that fails again and again would fill the disk.
func (e Etcd) DropUnfinished() error {
	// k3s renames SQLite's file once it has copied the objects, and only later stores the secrets.
	sqlite := e.in.path(serverDir, "db/state.db")
	if !e.in.SQLite().Exists() && e.in.exists(serverDir, "db/state.db.migrated") {
		if err := atomicfile.Rename(sqlite+".migrated", sqlite); err != nil {
			return err
		}
	}
	last := e.in.Scratch("unfinished-etcd")
	if err := os.RemoveAll(last); err != nil {
		return err
	}
	return atomicfile.Rename(e.in.path(serverDir, "db/etcd"), last)
}
