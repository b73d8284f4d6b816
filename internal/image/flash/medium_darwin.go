package flash

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"golang.org/x/sys/unix"
)

// synchronizeCache is DKIOCSYNCHRONIZECACHE of <sys/disk.h>. A raw disk does not take fsync.
const synchronizeCache = 0x20006416

func thisSystem() system { return diskutil{runDiskutil} }

func runDiskutil(ctx context.Context, args ...string) ([]byte, error) {
	out, err := exec.CommandContext(ctx, "/usr/sbin/diskutil", args...).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%w: %s", err, strings.TrimSpace(string(exit.Stderr)))
	}
	return out, err
}

func openMedium(d Disk, regular bool) (Medium, error) {
	if regular {
		f, err := openLocked(d.node)
		if err != nil {
			return nil, err
		}
		if _, err := unix.FcntlInt(f.Fd(), unix.F_NOCACHE, 1); err != nil {
			return nil, errors.Join(err, f.Close())
		}
		return regularFile{f}, nil
	}
	// On a disk, O_EXLOCK asks for the medium to oneself, and fails while any part of it is mounted.
	fd, err := unix.Open(d.node, unix.O_RDWR|unix.O_EXLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return rawDisk{os.NewFile(uintptr(fd), d.node)}, nil
}

// rawDisk is a /dev/rdisk, which has no cache.
type rawDisk struct{ *os.File }

func (rawDisk) Forget() error { return nil }

func (d rawDisk) Sync() error {
	err := unix.IoctlSetInt(int(d.Fd()), synchronizeCache, 0)
	if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.ENOTTY) {
		return nil // the disk has no cache to empty
	}
	return err
}

// Release ejects a flashed disk, which macOS would otherwise mount and write its own files to.
func (d rawDisk) Release(flashed bool) error {
	if err := d.Close(); err != nil || !flashed {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	if _, err := runDiskutil(ctx, "eject", strings.TrimPrefix(d.Name(), "/dev/r")); err != nil {
		return fmt.Errorf("eject it before you pull it, as diskutil could not: %w", err)
	}
	return nil
}

// regularFile is open with F_NOCACHE.
type regularFile struct{ *os.File }

func (regularFile) Forget() error        { return nil }
func (f regularFile) Release(bool) error { return f.Close() }
