//go:build linux

package contents

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/node/program"
)

// listed matches an entry of debugfs's `ls -p`: inode, mode, owner, group, name and size.
var listed = regexp.MustCompile(`/(\d+)/([0-7]+)/-?\d+/-?\d+/([^/]*)/(\d*)/\n`)

// readExt has debugfs list the directories, a level at a time.
func readExt(ctx context.Context, run program.Runner, device *os.File, s *Summary) error {
	const rootInode, deepest = "2", 32
	dirs, inodes := map[string]string{rootInode: ""}, map[string]bool{}
	for level, depth := []string{rootInode}, 0; len(level) > 0; depth++ {
		if depth == deepest {
			return errTooMany
		}
		// A long level is listed in pieces, which bounds the output.
		piece := level[:min(len(level), 1000)]
		out, err := listInodes(ctx, run, device.Name(), piece)
		if err != nil {
			return err
		}
		level = level[len(piece):]
		var dir string
		for _, field := range listed.FindAllStringSubmatch(string(out), 2*maxEntries) {
			inode, name := field[1], field[3]
			if name == "." {
				dir = dirs[inode]
			}
			if inode == "0" || name == "." || name == ".." {
				continue
			}
			mode, _ := strconv.ParseUint(field[2], 8, 32) // the pattern admits only digits
			size, _ := strconv.ParseInt(field[4], 10, 64) // a directory has none
			isDir := mode&unix.S_IFMT == unix.S_IFDIR
			if err := s.add(join(dir, name), isDir, size); err != nil {
				return err
			}
			if isDir && !inodes[inode] {
				dirs[inode], level = join(dir, name), append(level, inode)
			}
			inodes[inode] = true
		}
	}
	if s.Files > 0 {
		return nil
	}
	return checkSuperblock(source{ctx, device}, int64(len(inodes)))
}

// listInodes hands its commands over in memory, since the boot disk may take no writes.
func listInodes(ctx context.Context, run program.Runner, device string, inodes []string) ([]byte, error) {
	fd, err := unix.MemfdCreate("debugfs", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	commands := os.NewFile(uintptr(fd), fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), fd))
	defer commands.Close()
	for _, inode := range inodes {
		if _, err := fmt.Fprintf(commands, "ls -p <%s>\n", inode); err != nil {
			return nil, err
		}
	}
	// -c opens the device read-only, and leaves out the bitmaps, which take long to read on a large disk.
	return run(ctx, "debugfs", "-c", "-f", commands.Name(), device)
}

// checkSuperblock fails unless the filesystem is clean and has no inode in use but those found. debugfs
// reports no failure in its exit status, so this also catches a directory that it could not read.
func checkSuperblock(dev source, found int64) error {
	const clean, needsRecovery = 1, 0x4
	super, err := dev.read(1024, 1024)
	if err != nil {
		return err
	}
	firstFree := max(super.number(0x54, 4), 11)
	for _, own := range []int64{0x26c, 0x280} { // the project quotas' file, and the orphans'
		if super.number(own, 4) >= firstFree {
			found++
		}
	}
	switch inUse := super.number(0, 4) - super.number(0x10, 4); {
	case super.number(0x60, 4)&needsRecovery != 0:
		return errUnflushed
	case super.number(0x3a, 2) != clean:
		return errDamaged
	case inUse != firstFree-1+found:
		return errLost
	}
	return nil
}
