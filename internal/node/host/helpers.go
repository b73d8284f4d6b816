//go:build linux

package host

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
)

// Path turns a path of the node into one that this process can open.
func (h Host) Path(name string) string { return filepath.Join(h.Root, name) }

// Read returns a small file's text without padding, or "" if there is none.
func (h Host) Read(name string) string {
	data, _ := os.ReadFile(h.Path(name))
	return strings.Trim(string(data), " \t\r\n\x00")
}

// ReadWhole is for a file that is to be written again. Only one that does not exist is empty.
func (h Host) ReadWhole(name string) (string, error) {
	data, err := os.ReadFile(h.Path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return string(data), err
}

// Write replaces a file, unless it has that content already.
func (h Host) Write(name string, data []byte, mode fs.FileMode) error {
	_, err := atomicfile.Write(h.Path(name), data, mode)
	return err
}

// Exists counts a link that leads nowhere.
func (h Host) Exists(name string) bool {
	_, err := os.Lstat(h.Path(name))
	return err == nil
}

// BootID is the kernel's.
func (h Host) BootID() string { return h.Read("/proc/sys/kernel/random/boot_id") }

// Since takes a time from Monotonic.
func (h Host) Since(t time.Time) time.Duration { return h.Monotonic().Sub(t) }

// Due reports whether something that was last done at a time from Monotonic, or never, is to be done again.
func (h Host) Due(last time.Time, every time.Duration) bool {
	return last.IsZero() || h.Since(last) >= every
}
