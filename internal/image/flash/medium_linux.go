package flash

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

func openMedium(d Disk, regular bool) (Medium, error) {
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

// The ioctls of <scsi/scsi_ioctl.h> and <linux/cdrom.h>, which a card reader takes too.
const (
	doorUnlock  = 0x5381
	ejectMedium = 0x5309
)

// ejector returns what takes a card or a USB disk away from the system until it is plugged in again.
func (b blockDir) ejector() func(open *os.File) error {
	device, _ := filepath.EvalSymlinks(filepath.Join(string(b), "device")) // without one, the write below fails
	tell := func(file, text string) func(*os.File) error {
		return func(*os.File) error { return os.WriteFile(filepath.Join(string(b), "device", file), []byte(text), 0) }
	}
	switch {
	case b.attr("device/type") == "SD":
		return tell("driver/unbind", filepath.Base(device))
	case b.attr("removable") != "1":
		return tell("delete", "1")
	}
	// The reader itself stays, for the next card.
	return func(open *os.File) error {
		_ = unix.IoctlSetInt(int(open.Fd()), doorUnlock, 0) // opening it has locked it, if it has a lock
		return unix.IoctlSetInt(int(open.Fd()), ejectMedium, 0)
	}
}

// Release ejects a flashed card while it is still ours. Once it is closed, udev has the new
// partitions read, and a desktop may mount them just as the card is pulled.
func (b blockDevice) Release(flashed bool) (err error) {
	if flashed && b.eject != nil {
		err = b.eject(b.File)
		if err == nil {
			return b.Close()
		}
		err = fmt.Errorf("it could not be ejected, so see that nothing has mounted it before you pull it: %w", err)
	}
	if flashed {
		// The kernel then shows the new partitions. Not every kind of device does, and no harm comes of that.
		_ = unix.IoctlSetInt(int(b.Fd()), unix.BLKRRPART, 0)
	}
	return errors.Join(err, b.Close())
}
