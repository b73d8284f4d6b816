//go:build linux || darwin

package flash

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Supported returns an error where this program cannot write to disks.
func Supported() error { return nil }

// openLocked opens a regular file that exists, unless another program has locked
// it: QEMU does by fcntl, and others by flock. A filesystem without locks is no reason to stop.
func openLocked(path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	other := unix.Flock_t{Type: unix.F_WRLCK}
	if unix.FcntlFlock(f.Fd(), unix.F_GETLK, &other) == nil && other.Type != unix.F_UNLCK ||
		errors.Is(unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
		_ = f.Close()
		return nil, unix.EBUSY
	}
	return f, nil
}
