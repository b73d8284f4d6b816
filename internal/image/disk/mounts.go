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
	"time"

	"github.com/prole-image/prole-image/internal/image/imagefs"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/symlink"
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

// tree is the plan.Tree of an image.
type tree struct{ im *Image }

// locate returns the volume that holds name, which has no symlink among its
// parents, and the name inside it.
func (t tree) locate(name string) (home *volume, inner string) {
	home, inner = t.im.root, name
	for _, v := range t.im.volumes {
		if rest, ok := v.holds(name); ok && v.files() != nil && len(v.Mount) > len(home.Mount) {
			home, inner = v, rest
		}
	}
	return home, inner
}

// holds reports whether name is at or below the mount point of v, which is not root.
func (v *volume) holds(name string) (inner string, ok bool) {
	rest, ok := strings.CutPrefix("/"+name+"/", v.Mount+"/")
	return path.Clean(rest), ok && v.Mount != ""
}

func (t tree) lstat(name string) (fs.FileInfo, error) {
	v, inner := t.locate(name)
	if inner != "." || v == t.im.root {
		return v.files().Lstat(inner)
	}
	if v.ext4 == nil {
		return imagefs.Info(name, 0, fs.ModeDir|0o755, time.Time{}, nil), nil // the root of FAT has no entry
	}
	info, err := v.ext4.Lstat(".")
	if err != nil {
		return nil, err
	}
	return renamed(info, name), nil
}

func (t tree) readLink(name string) (string, error) {
	v, inner := t.locate(name)
	if v.ext4 == nil {
		return "", fs.ErrInvalid
	}
	return v.ext4.ReadLink(inner)
}

// resolve follows the symlinks among name's parents, and its own if follow is
// set, across filesystems. The result need not exist.
func (t tree) resolve(name string, follow bool) (string, error) {
	resolved, err := symlink.Resolve(name, func(at string, last bool) (string, error) {
		if at == "/" || last && !follow {
			return "", nil
		}
		info, err := t.lstat(at[1:])
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return "", nil
		case err != nil || info.Mode()&fs.ModeSymlink == 0:
			return "", err
		}
		return t.readLink(at[1:])
	})
	return path.Clean(strings.TrimPrefix(resolved, "/")), err
}

// query resolves name, and gives any error the name as the caller spelled it.
func query[T any](t tree, op, name string, follow bool, fn func(resolved string) (T, error)) (result T, err error) {
	if !fs.ValidPath(name) {
		return result, &fs.PathError{Op: op, Path: name, Err: fs.ErrInvalid}
	}
	resolved, err := t.resolve(name, follow)
	if err == nil {
		result, err = fn(resolved)
	}
	return result, imagefs.Error(op, name, hint.Cause(err))
}

func (t tree) Lstat(name string) (fs.FileInfo, error) { return query(t, "lstat", name, false, t.lstat) }
func (t tree) ReadLink(name string) (string, error) {
	return query(t, "readlink", name, false, t.readLink)
}
func (t tree) ReadDir(name string) ([]fs.DirEntry, error) {
	return query(t, "readdir", name, true, t.readDir)
}

func (t tree) Stat(name string) (fs.FileInfo, error) {
	info, err := query(t, "stat", name, true, t.lstat)
	if err != nil {
		return nil, err
	}
	return renamed(info, name), nil
}

func (t tree) readDir(name string) ([]fs.DirEntry, error) {
	home, inner := t.locate(name)
	entries, err := home.files().ReadDir(inner)
	if err != nil {
		return nil, err
	}
	for _, v := range t.im.volumes {
		if v == t.im.root || v.Mount == "" || v.files() == nil || path.Dir(v.Mount[1:]) != name {
			continue
		}
		info, err := t.lstat(v.Mount[1:])
		if err != nil {
			return nil, err
		}
		entries = slices.DeleteFunc(entries, func(e fs.DirEntry) bool { return e.Name() == info.Name() })
		entries = append(entries, fs.FileInfoToDirEntry(info))
	}
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	return entries, nil
}

func (t tree) Open(name string) (fs.File, error) {
	return query(t, "open", name, true, func(resolved string) (fs.File, error) {
		info, err := t.lstat(resolved)
		if err != nil {
			return nil, err
		}
		if info.IsDir() {
			entries, err := t.readDir(resolved)
			return imagefs.Dir(renamed(info, name), entries), err
		}
		v, inner := t.locate(resolved)
		return v.files().Open(inner)
	})
}

func (t tree) ReadFile(name string) ([]byte, error) {
	return query(t, "read", name, true, func(resolved string) ([]byte, error) {
		v, inner := t.locate(resolved)
		return fs.ReadFile(v.files(), inner)
	})
}

func renamed(info fs.FileInfo, name string) fs.FileInfo {
	return imagefs.Info(name, info.Size(), info.Mode(), info.ModTime(), info.Sys())
}
