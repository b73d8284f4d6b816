package k3s

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
)

// The bytes that SQLite locks: in the database (sqlite.org/fileformat.html), and in its -shm file (walformat.html).
const (
	sharedFirst, sharedSize                       = 0x40000002, 510
	writeLock, checkpointLock, readLock, openLock = 120, 121, 127, 128
)

// lockTimeout is for a checkpoint or a transaction to end.
const lockTimeout = time.Minute

// ErrNotShared means that no running k3s has the database open with a write-ahead log.
var ErrNotShared = errors.New("SQLite cannot be copied while it is in use")

// CopyLive is Copy beside a running k3s, which goes on reading and writing. It holds SQLite's own locks, so that the
// database does not change and its log only grows. SQLite drops whatever follows the last whole transaction in a log.
func (s SQLite) CopyLive(ctx context.Context, dir string) error {
	name := s.in.path(serverDir, "db/state.db")
	shm, err := os.OpenFile(name+"-shm", os.O_RDWR, 0)
	if err != nil {
		return ErrNotShared
	}
	defer shm.Close()
	db, err := os.Open(name)
	if err != nil {
		return err
	}
	defer db.Close()
	if unlocked(shm, openLock) {
		return ErrNotShared
	}
	for _, passes := range []func() bool{
		// A k3s that stops meanwhile must not take itself for the last user, which empties the log.
		func() bool { return lock(db, unix.F_RDLCK, sharedFirst, sharedSize) },
		// Only a checkpoint writes to the database. One that finds this lock taken is skipped, and does not wait.
		func() bool { return lock(shm, unix.F_WRLCK, checkpointLock, 1) },
		// The log starts again from its beginning only while it has no reader, and a writer may be about to do so.
		func() bool { return lock(shm, unix.F_RDLCK, readLock, 1) },
		func() bool { return unlocked(shm, writeLock) },
	} {
		done := func(context.Context) (bool, error) { return passes(), nil }
		if err := wait.PollUntilContextTimeout(ctx, time.Millisecond, lockTimeout, true, done); err != nil {
			return fmt.Errorf("wait for SQLite's locks: %w", err)
		}
	}
	return s.Copy(dir)
}

// lock takes one that lasts until f is closed, whatever else this process opens and closes.
func lock(f *os.File, kind int16, first, size int64) bool {
	return unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: kind, Start: first, Len: size}) == nil
}

func unlocked(f *os.File, at int64) bool {
	held := unix.Flock_t{Type: unix.F_WRLCK, Start: at, Len: 1}
	return unix.FcntlFlock(f.Fd(), unix.F_OFD_GETLK, &held) == nil && held.Type == unix.F_UNLCK
}
