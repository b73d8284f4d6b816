//go:build linux

// Package contents lists the files of a filesystem that is not mounted. It opens the device for reading only, so no
// journal is replayed and no flag is set, and it needs no driver in the kernel.
package contents

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/node/program"
)

const (
	// maxEntries bounds the time spent on a full disk, and on one whose directories form a loop.
	maxEntries = 100_000
	maxNames   = 3
)

var (
	// ErrUnknownType is for a filesystem that Read has no reader for.
	ErrUnknownType = errors.New("its files cannot be listed")

	errTooMany   = errors.New("it has too many entries to list")
	errDamaged   = errors.New("it is damaged")
	errLost      = errors.New("it holds data that no directory lists")
	errUnflushed = errors.New("it was not unmounted cleanly, and its journal may hold files")
)

// litter matches what Windows, macOS and Linux desktops leave by themselves. Whatever else is in a wastebasket, in
// lost+found or among Windows's restore points can be had back, and so counts.
var litter = regexp.MustCompile(`(?is)^(` + strings.Join([]string{
	`System Volume Information/(IndexerVolumeGuid|WPSettings\.dat|tracking\.log|MountPointManagerRemoteDatabase)`,
	`System Volume Information/(Chkdsk/Chkdsk\d+\.log|EfaSIDat/SYMEFA\.DB)`,
	`(\$RECYCLE\.BIN|RECYCLER)/([^/]+/)?desktop\.ini`,
	`\.Spotlight-V100/(Store-V\d/.*|VolumeConfiguration\.plist)`,
	`\.fseventsd/(fseventsd-uuid|no_log|[[:xdigit:]]{16})`,
	`\._(\.|\.Trashes|\.TemporaryItems|\.fseventsd|\.Spotlight-V100|\.apdisk)?`,
	`\.(Trashes|TemporaryItems)/\._[^/]+`,
	`\.apdisk|\.metadata_never_index|\.com\.apple\.timemachine\.donotpresent|\.Trash-\d+/directorysizes`,
	`(.*/)?(\._)?\.DS_Store`,
}, "|") + `)$`)

// Summary is what a filesystem holds, less directories and what an operating system leaves by itself.
type Summary struct {
	Files int
	Bytes int64
	// Names are the first of the entries of the root directory that are or hold such files, in order.
	Names []string
	// More says that Names leaves some out, and Partial that the counts do.
	More, Partial bool

	entries int
}

// Read lists the filesystem on device, whose type is as blkid names it. With no error and no files, the filesystem's
// own accounts agree that it is empty. An error reads as a clause about the filesystem.
func Read(ctx context.Context, run program.Runner, device, fsType string) (Summary, error) {
	f, err := os.Open(device)
	if err != nil {
		return Summary{}, err
	}
	defer f.Close()
	var s Summary
	switch dev := (source{ctx, f}); fsType {
	case "vfat":
		err = readFAT(dev, &s)
	case "exfat":
		err = readExFAT(dev, &s)
	case "ntfs":
		err = readNTFS(dev, &s)
	case "ext4", "ext3", "ext2":
		err = readExt(ctx, run, f, &s)
	default:
		err = ErrUnknownType
	}
	if err != nil && s.Files > 0 {
		s.Partial, err = true, ctx.Err()
	}
	return s, err
}

// add notes one entry, by its path from the root.
func (s *Summary) add(name string, isDir bool, size int64) error {
	s.entries++
	if s.entries > maxEntries || len(name) > 4096 {
		return errTooMany
	}
	if isDir || litter.MatchString(name) {
		return nil
	}
	s.Files++
	s.Bytes += max(size, 0)
	top, _, nested := strings.Cut(name, "/")
	if nested {
		top += "/"
	}
	if i, listed := slices.BinarySearch(s.Names, top); !listed {
		s.Names = slices.Insert(s.Names, i, top)
	}
	if len(s.Names) > maxNames {
		s.Names, s.More = s.Names[:maxNames], true
	}
	return nil
}

// join keeps a name such as ".." or "a/b" from passing for another path.
func join(dir, name string) string {
	if name == "" || name == "." || name == ".." || strings.Contains(name, "/") {
		name = fmt.Sprintf("%q", strings.ReplaceAll(name, "/", "_"))
	}
	return path.Join(dir, name)
}
