package base

import (
	"os"

	"golang.org/x/sys/unix"
)

// clone makes dst share the blocks of src, and reports whether the filesystem could.
func clone(dst, src *os.File) bool {
	return unix.IoctlFileClone(int(dst.Fd()), int(src.Fd())) == nil
}

// copyRange copies up to n bytes at off within the kernel, and returns how many: 0 if it cannot.
func copyRange(dst, src *os.File, off, n int64) int64 {
	from, to := off, off
	done, err := unix.CopyFileRange(int(src.Fd()), &from, int(dst.Fd()), &to, int(n), 0)
	if err != nil {
		return 0
	}
	return int64(done)
}

// startWriteback is only advice; the sync that follows reports any fault.
func startWriteback(f *os.File) {
	_ = unix.SyncFileRange(int(f.Fd()), 0, 0, unix.SYNC_FILE_RANGE_WRITE)
}

// widen lets the writer of a pipe run far ahead of its reader, which saves most
// switches between them.
func widen(pipe *os.File) {
	_, _ = unix.FcntlInt(pipe.Fd(), unix.F_SETPIPE_SZ, 1<<20)
}
