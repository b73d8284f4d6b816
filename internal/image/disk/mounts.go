package disk

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/prole-image/prole-image/internal/provision/cmdline"
)

// findRoot picks the ext4 filesystem that holds a system.
func (im *Image) findRoot() error {
	var systems []*volume
	for _, v := range im.volumes {
		if v.ext4 != nil && v.has("etc/os-release", "usr/lib/os-release", "etc/passwd") && v.has("usr", "bin") {
			systems = append(systems, v)
		}
	}
	switch len(systems) {
	case 0:
		return im.unknownLayout("no ext4 partition holds a Linux system")
	case 1:
		im.root = systems[0]
		im.root.Mount = "/"
		return nil
	}
	return im.unknownLayout("more than one partition holds a Linux system, so it is not clear which one boots")
}

func (im *Image) unknownLayout(what string) error {
	var found []string
	for _, v := range im.volumes {
		text := fmt.Sprintf("partition %d, %d MiB, %s", v.Number, v.Size/mib, v.Type)
		if v.Label != "" {
			text += fmt.Sprintf(" labelled %q", v.Label)
		}
		if v.fault != nil {
			text += fmt.Sprintf(" (%v)", v.fault)
		}
		found = append(found, text)
	}
	return unfit("%s; the image's %s has %s", what, strings.ToUpper(im.Table()), strings.Join(found, "; "))
}

// findMounts places the other filesystems by root's fstab, or failing that by what they hold.
func (im *Image) findMounts() error {
	content, err := im.root.ext4.ReadFile("etc/fstab")
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("read /etc/fstab in the image: %w", err)
	}
	fstab, err := cmdline.Text(content)
	if err != nil {
		return fmt.Errorf("read /etc/fstab in the image: %w", err)
	}
	for line := range strings.Lines(fstab) {
		fields := strings.Fields(line)
		if len(fields) < 2 || !path.IsAbs(fields[1]) {
			continue
		}
		if devicePath.MatchString(fields[0]) && plugIn.MatchString(fields[1]) {
			continue // on a Pi that booted from its card, /dev/sda1 was a USB disk
		}
		if i := slices.IndexFunc(im.volumes, func(v *volume) bool { return v.isNamed(unescape(fields[0])) }); i >= 0 {
			im.mount(im.volumes[i], unescape(fields[1]))
		}
	}
	for _, v := range im.volumes {
		if v.ext4 != nil && v.has("grub/grub.cfg") {
			im.mount(v, "/boot")
		}
	}
	for _, v := range im.volumes {
		switch {
		case v.fault != nil && (v.Mount != "" || v.Type == "fat"):
			return damaged("read partition %d of the image: %w", v.Number, v.fault)
		case v.fat == nil:
		case v.has("config.txt", "start.elf", "start4.elf"):
			im.mount(v, im.firstDir("/boot/firmware", "/boot"))
		case v.has("EFI"):
			im.mount(v, im.firstDir("/boot/efi", "/efi"))
		}
	}
	return nil
}

// mount places v, unless it has a place or the place is taken.
func (im *Image) mount(v *volume, dir string) {
	name, err := tree{im}.resolve(strings.Trim(dir, "/"), true)
	dir = path.Join("/", name)
	if err == nil && v.Mount == "" && !slices.ContainsFunc(im.volumes, func(o *volume) bool { return o.Mount == dir }) {
		v.Mount = dir
	}
}

// PartitionAt returns a name for the partition at a mount point that holds on any disk, or "" if there
// is none. It also reports whether device, spelled as in fstab, means that partition.
func (im *Image) PartitionAt(mountPoint, device string) (name string, same bool) {
	dir, err := tree{im}.resolve(path.Clean("./"+unescape(mountPoint)), true)
	i := slices.IndexFunc(im.volumes, func(v *volume) bool { return v.Mount == path.Join("/", dir) })
	if err != nil || i < 0 {
		return "", false
	}
	v := im.volumes[i]
	name = "PARTUUID=" + strings.ToLower(v.partUUID)
	if strings.HasPrefix(v.partUUID, "00000000-") { // an MBR with no disk ID gives its partitions no UUIDs
		name = "UUID=" + v.uuid
	}
	return name, v.isNamed(unescape(device))
}

// firstDir returns the first of dirs that exists, or else the first.
func (im *Image) firstDir(dirs ...string) string {
	for _, dir := range dirs {
		if info, err := im.Tree().Stat(dir[1:]); err == nil && info.IsDir() {
			return dir
		}
	}
	return dirs[0]
}

var (
	// Only the first disk of a kind can be this image.
	devicePath = regexp.MustCompile(`^/dev/(?:mmcblk\dp|nvme0n1p|(?:s|v|xv|h)da)(\d+)$`)
	plugIn     = regexp.MustCompile(`^/(mnt|media|srv|home/.)`)
	escape     = regexp.MustCompile(`\\(?:[0-3][0-7][0-7]|x[0-9a-f]{2})`)
)

// isNamed reports whether spec, the first field of an fstab line, means v.
func (v *volume) isNamed(spec string) bool {
	if m := devicePath.FindStringSubmatch(spec); m != nil {
		return m[1] == strconv.Itoa(v.Number)
	}
	tag, value, _ := strings.Cut(spec, "=")
	if link, ok := strings.CutPrefix(spec, "/dev/disk/by-"); ok {
		tag, value, _ = strings.Cut(link, "/")
	}
	names := map[string]string{"UUID": v.uuid, "LABEL": v.Label, "PARTUUID": v.partUUID, "PARTLABEL": v.partLabel}
	ours := names[strings.ToUpper(tag)]
	return ours != "" && strings.EqualFold(ours, strings.Trim(value, `"'`))
}

// unescape decodes fstab's \040 and udev's \x20.
func unescape(field string) string {
	return escape.ReplaceAllStringFunc(field, func(code string) string {
		decoded, _ := strconv.Unquote(`"` + code + `"`)
		return decoded
	})
}
