package flash

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

func openMedium(d Disk, regular bool) (medium, error) {
	if regular {
		f, err := openLocked(d.node)
		return regularFile{f}, err
	}
	// With O_EXCL the kernel refuses a disk that anything has mounted or claimed,
	// in any namespace, and lets nothing do so until it is closed.
	f, err := os.OpenFile(d.node, os.O_RDWR|os.O_EXCL|unix.O_DIRECT, 0)
	return blockDevice{f, d.eject}, err
}

// blockDevice is open for direct I/O, so progress is what the disk has taken, and reads are the disk's.
type blockDevice struct {
	*os.File
	eject func(open *os.File) error
}

func (blockDevice) Forget() error { return nil }

// regularFile goes through the page cache, as filesystems differ in what direct I/O they take.
type regularFile struct{ *os.File }

// writeBehind is how far the disk may lag behind a file's writer.
const writeBehind = 64 << 20

// WriteAt keeps the disk busy, and close enough behind that the last Sync is short.
func (f regularFile) WriteAt(p []byte, at int64) (int, error) {
	n, err := f.File.WriteAt(p, at)
	if err == nil {
		err = unix.SyncFileRange(int(f.Fd()), at, int64(n), unix.SYNC_FILE_RANGE_WRITE)
	}
	if err == nil && at > writeBehind {
		// This reports a failed write only once, and so in place of Sync.
		err = unix.SyncFileRange(int(f.Fd()), 0, at-writeBehind, unix.SYNC_FILE_RANGE_WAIT_BEFORE)
	}
	if errors.Is(err, errors.ErrUnsupported) && n == len(p) {
		return n, nil
	}
	return n, err
}

func (f regularFile) Forget() error      { return unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED) }
func (f regularFile) Release(bool) error { return f.Close() }
