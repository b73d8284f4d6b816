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

// EtcdUnfinished reports whether a founder's etcd exists, but lacks the cluster's secrets or the
// rest of its SQLite. k3s takes any etcd for a finished one, and refuses to start without the secrets.
func (i Install) EtcdUnfinished() bool {
	if !i.HasEtcd() || i.HasSQLite() {
		return i.HasEtcd()
	}
	// k3s too looks in this file, and not in the log. What cannot be read is left alone.
	db, err := os.ReadFile(i.path(serverDir, "db/etcd/member/snap/db"))
	return errors.Is(err, fs.ErrNotExist) || err == nil && !bytes.Contains(db, []byte(bootstrapKey))
}

// DropUnfinishedEtcd moves it out of k3s's way. Only the last is kept, or a k3s that fails again and again would fill the disk.
func (i Install) DropUnfinishedEtcd() error {
	// k3s renames SQLite's file once it has copied the objects, and only later stores the secrets.
	if sqlite := i.path(serverDir, "db/state.db"); !i.HasSQLite() && i.exists(serverDir, "db/state.db.migrated") {
		if err := atomicfile.Rename(sqlite+".migrated", sqlite); err != nil {
			return err
		}
	}
	last := i.Scratch("unfinished-etcd")
	if err := os.RemoveAll(last); err != nil {
		return err
	}
	return atomicfile.Rename(i.path(serverDir, "db/etcd"), last)
}
