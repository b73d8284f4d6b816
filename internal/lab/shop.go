//go:build linux

package lab

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
)

// WindowsFS is a filesystem that disks are sold with.
type WindowsFS string

const (
	NTFS  WindowsFS = "ntfs"
	ExFAT WindowsFS = "exfat"
)

// shopFormat partitions the file $1 as Windows would, makes the filesystem $2 with the label $3,
// and copies the directory $4 into it. The drivers are FUSE's, since a host's kernel may have none.
const shopFormat = `set -eu
printf 'label: gpt\nsize=16M, type=%s\ntype=%s\n' \
	E3C9E316-0B5C-4DB8-817D-F92DF00215AE EBD0A0A2-B9E5-4433-87C0-68B6B72699C7 | sfdisk --quiet "$1"
set -- "$@" $(partx --noheadings --output START,SECTORS --nr 2 "$1")
part=$(losetup --find --show --offset $(($5 * 512)) --sizelimit $(($6 * 512)) "$1")
trap 'losetup --detach "$part"' EXIT
mkdir "$4.mount"
case $2 in
ntfs) mkfs.ntfs --quick --quiet --partition-start "$5" --label "$3" "$part" && ntfs-3g "$part" "$4.mount" ;;
exfat) mkfs.exfat -L "$3" "$part" && mount.exfat-fuse "$part" "$4.mount" ;;
esac
trap 'umount "$4.mount"; losetup --detach "$part"' EXIT
cp -r "$4/." "$4.mount"
`

// ShopDisk makes a disk as a shop sells it, with files, by name, on its one filesystem.
func (l *Lab) ShopDisk(cfg DiskConfig, fs WindowsFS, label string, files map[string][]byte) *Disk {
	l.t.Helper()
	action := fmt.Sprintf("make a disk with %s", fs)
	dir := l.Dir()
	for name, content := range files {
		path := filepath.Join(dir, name)
		l.must(action, os.MkdirAll(filepath.Dir(path), 0o755))
		l.must(action, os.WriteFile(path, content, 0o644))
	}
	cfg.Size = cmp.Or(cfg.Size, 4*GiB)
	disk := l.Disk(cfg)
	_, err := runTool("unshare", "--mount", "sh", "-c", shopFormat, "sh", disk.Path, string(fs), label, dir)
	l.must(action, err)
	return disk
}
