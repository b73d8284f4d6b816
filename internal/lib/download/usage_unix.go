//go:build unix

package download

import (
	"io/fs"
	"syscall"
)

// diskUsage leaves out the holes, which are most of an unpacked image.
func diskUsage(info fs.FileInfo) int64 {
	if st, ok := info.Sys().(*syscall.Stat_t); ok {
		return min(st.Blocks*512, info.Size())
	}
	return info.Size()
}
