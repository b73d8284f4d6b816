package base

import (
	"os"

	"golang.org/x/sys/windows"
)

// allowHoles marks f as sparse, without which NTFS writes out the zeros that were skipped.
func allowHoles(f *os.File) {
	var returned uint32
	_ = windows.DeviceIoControl(windows.Handle(f.Fd()), windows.FSCTL_SET_SPARSE, nil, 0, nil, 0, &returned, nil)
}
