package k3s

import (
	"bytes"
	"errors"
	"io/fs"
	"os"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
)

// bootstrapKey begins the key under which k3s stores the cluster's secrets, once a new etcd is up.
const bootstrapKey = "/bootstrap/"

// Unfinished reports whether a founder's etcd exists, but lacks the cluster's secrets or the
// rest of its SQLite. k3s takes any etcd for a finished one, and refuses to start without the secrets.
func (e Etcd) Unfinished() bool {
	if !e.Exists() || e.in.SQLite().Exists() {
		return e.Exists()
	}
	// k3s too looks in this file, and not in the log. What cannot be read is left alone.
	db, err := os.ReadFile(e.in.path(serverDir, "db/etcd/member/snap/db"))
	return errors.Is(err, fs.ErrNotExist) || err == nil && !bytes.Contains(db, []byte(bootstrapKey))
}

// DropUnfinished moves it out of k3s's way. Only the last is kept, or a k3s that fails again and again would fill the disk.
func (e Etcd) DropUnfinished() error {
	// k3s renames SQLite's file once it has copied the objects, and only later stores the secrets.
	if sqlite := e.in.path(serverDir, "db/state.db"); !e.in.SQLite().Exists() && e.in.exists(serverDir, "db/state.db.migrated") {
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
