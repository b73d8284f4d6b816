package state

import "time"

// BackupTime returns when this server last gave a whole backup, or the zero time.
func (s Store) BackupTime() time.Time { return s.readTime("last-backup") }

// SaveBackupTime records that a backup of that time is complete. Any goroutine may call it.
func (s Store) SaveBackupTime(t time.Time) error { return s.writeTime("last-backup", t) }
