package flash

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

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
