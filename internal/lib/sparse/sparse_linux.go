package sparse

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// next returns the first stretch that is not a hole. Where the filesystem cannot tell, all the rest is data.
func next(f *os.File, from, to int64) (start, end int64) {
	start, err := f.Seek(from, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		return to, to
	}
	if err != nil || start < from {
		return from, to
	}
	end, err = f.Seek(start, unix.SEEK_HOLE)
	if err != nil || end <= start {
		return start, to
	}
	return start, min(end, to)
}
