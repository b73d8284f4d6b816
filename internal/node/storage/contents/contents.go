//go:build linux

// Package contents lists the files of a filesystem that is not mounted. It opens the device for reading only, so no
// journal is replayed and no flag is set, and it needs no driver in the kernel.
package contents

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"unicode/utf16"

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

// maxRead is more than any directory of FAT can hold, or any cluster of exFAT.
const maxRead = 32 << 20

// source is a device whose every number may be wrong.
type source struct {
	ctx context.Context
	io.ReaderAt
}

func (s source) read(offset, length int64) (block, error) {
	if err := s.ctx.Err(); err != nil {
		return nil, err
	}
	if offset < 0 || length <= 0 || length > maxRead {
		return nil, errDamaged
	}
	b := make(block, length)
	_, err := s.ReadAt(b, offset)
	if errors.Is(err, io.EOF) {
		err = errDamaged
	}
	return b, err
}

// block is bytes of a device. Past its end it reads as nothing, or as zero.
type block []byte

func (b block) part(offset, length int64) block {
	if offset < 0 || length < 0 || offset > int64(len(b)) {
		return nil
	}
	return b[offset : offset+min(length, int64(len(b))-offset)]
}

func (b block) number(offset, width int64) int64 {
	var n [8]byte
	copy(n[:], b.part(offset, width))
	return int64(binary.LittleEndian.Uint64(n[:]))
}

func (b block) has(offset int64, text string) bool {
	return string(b.part(offset, int64(len(text)))) == text
}

// text reads UTF-16, up to the first zero.
func (b block) text() string {
	var units []uint16
	for at := int64(0); b.number(at, 2) != 0; at += 2 {
		units = append(units, uint16(b.number(at, 2)))
	}
	return string(utf16.Decode(units))
}
