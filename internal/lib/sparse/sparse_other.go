//go:build !linux

package sparse

import "os"

// next takes all for data. Windows has no SEEK_DATA, and that of macOS has been known to report unsynced data as holes.
func next(_ *os.File, from, to int64) (start, end int64) { return from, to }
