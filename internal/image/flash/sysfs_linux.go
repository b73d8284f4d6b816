package flash

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// sysfs reads Linux's view of its disks from /sys, /proc and udev's database, below root.
type sysfs struct{ root string }

func thisSystem() system { return sysfs{"/"} }

// blockDir is the directory of a disk, a partition or a mapped device in /sys/devices.
type blockDir string

func (b blockDir) name() string { return filepath.Base(string(b)) }
func (b blockDir) node() string { return "/dev/" + strings.ReplaceAll(b.name(), "!", "/") }

// attr returns "" for an attribute that this kind of device lacks.
func (b blockDir) attr(name string) string {
	data, _ := os.ReadFile(filepath.Join(string(b), name))
	return strings.TrimSpace(string(data))
}

func (b blockDir) number(name string) int64 {
	n, _ := strconv.ParseInt(b.attr(name), 10, 64)
	return n
}

// blockDirs lists the devices in a directory, or those that its links lead to.
func blockDirs(path ...string) (found []blockDir) {
	dir := filepath.Join(path...)
	entries, _ := os.ReadDir(dir)
	for _, e := range entries {
		resolved, err := filepath.EvalSymlinks(filepath.Join(dir, e.Name()))
		if err == nil && blockDir(resolved).attr("size") != "" {
			found = append(found, blockDir(resolved))
		}
	}
	return found
}

func (b blockDir) partitions() []blockDir {
	return slices.DeleteFunc(blockDirs(string(b)), func(p blockDir) bool { return p.attr("partition") == "" })
}

// stack returns b and all that is built on it: partitions, and LVM, LUKS and md devices.
func (b blockDir) stack() []blockDir {
	all := []blockDir{b}
	for _, above := range slices.Concat(b.partitions(), blockDirs(string(b), "holders")) {
		all = append(all, above.stack()...)
	}
	return all
}

func (s sysfs) disks(context.Context) (disks []Disk, err error) {
	if _, err := os.ReadDir(filepath.Join(s.root, "sys/block")); err != nil {
		return nil, err
	}
	for _, b := range blockDirs(s.root, "sys/block") {
		d, err := s.disk(b)
		if err != nil {
			return nil, err
		}
		if d.removable {
			d.Labels = s.labels(b)
		}
		disks = append(disks, d)
	}
	return disks, nil
}

func (s sysfs) describe(_ context.Context, path string, info fs.FileInfo) (d Disk, err error) {
	switch {
	case info.Mode().IsRegular():
		d = fileDisk(path, info)
		d.holder = s.loopOn(func(backing string) bool {
			other, err := os.Stat(backing)
			return err == nil && os.SameFile(info, other)
		})
		return d, nil
	case info.Mode()&fs.ModeCharDevice != 0:
		return d, notADisk(path)
	}
	number := uint64(info.Sys().(*syscall.Stat_t).Rdev) //nolint:unconvert // it is narrower on some architectures
	link := fmt.Sprintf("sys/dev/block/%d:%d", unix.Major(number), unix.Minor(number))
	dir, err := filepath.EvalSymlinks(filepath.Join(s.root, link))
	if err == nil {
		d, err = s.disk(blockDir(dir))
	}
	if err != nil {
		return d, hint.With(cannotTell(path, err), "check that it is plugged in, and that /sys and /proc are mounted")
	}
	d.node = path
	return d, nil
}

var (
	// hardware leaves out optical drives, eMMC's boot areas and all that is virtual.
	hardware = regexp.MustCompile(`^((sd|vd|xvd)[a-z]+|nvme\d+n\d+|mmcblk\d+)$`)
	usbBus   = regexp.MustCompile(`/usb\d+/`)
)

func (s sysfs) disk(b blockDir) (Disk, error) {
	d := Disk{
		Path: b.node(), Model: b.model(), Size: b.number("size") * sector, // sysfs always counts in 512s
		sectorSize: b.number("queue/logical_block_size"), readOnly: b.attr("ro") == "1",
	}
	if hardware.MatchString(b.name()) {
		// Cards and eMMC share a name; only the type tells them apart.
		d.removable = b.attr("removable") == "1" || usbBus.MatchString(string(b)) ||
			strings.HasPrefix(b.attr("device/type"), "SD")
		d.Fixed = !d.removable
	}
	if d.removable {
		d.eject = b.ejector()
	}
	if b.attr("partition") != "" {
		d.partOf = []string{blockDir(filepath.Dir(string(b))).node()}
	}
	for _, below := range blockDirs(string(b), "slaves") {
		d.partOf = append(d.partOf, below.node())
	}
	if file := b.attr("loop/backing_file"); file != "" {
		d.backing, _ = os.Stat(file) // it may have been deleted
	}
	return d, s.findUses(&d, b.stack())
}

func (b blockDir) model() string {
	if file := b.attr("loop/backing_file"); file != "" {
		return "a loop device on " + filepath.Base(file)
	}
	model := cmp.Or(b.attr("device/model"), b.attr("device/name"))
	// Every SATA disk's vendor is "ATA", and a PCI device's is a number.
	if vendor := b.attr("device/vendor"); vendor != "ATA" && !strings.HasPrefix(vendor, "0x") {
		model = vendor + " " + model
	}
	return strings.TrimSpace(model)
}

// findUses fills in the mounts and the holder. What it cannot see, such as a
// mount in a container, makes the exclusive open fail later.
func (s sysfs) findUses(d *Disk, stack []blockDir) error {
	inStack := func(path string) bool {
		if !strings.HasPrefix(path, "/dev/") {
			return false
		}
		resolved, err := filepath.EvalSymlinks(filepath.Join(s.root, path))
		return slices.ContainsFunc(stack, func(b blockDir) bool {
			return path == b.node() || err == nil && resolved == filepath.Join(s.root, b.node())
		})
	}
	table, err := os.Open(filepath.Join(s.root, "proc/self/mountinfo"))
	if err != nil {
		return err
	}
	defer table.Close()
	mounts, err := mountinfo.GetMountsFromReader(table, nil)
	if err != nil {
		return err
	}
	for _, m := range mounts {
		// The source may be the made-up /dev/root, and on btrfs the number is made up.
		number := fmt.Sprintf("%d:%d", m.Major, m.Minor)
		if slices.ContainsFunc(stack, func(b blockDir) bool { return b.attr("dev") == number }) || inStack(m.Source) {
			d.Mounts = append(d.Mounts, m.Mountpoint)
		}
	}
	d.unmount = "sudo umount"
	for _, point := range slices.Backward(d.Mounts) {
		d.unmount += " '" + strings.ReplaceAll(point, "'", `'\''`) + "'"
	}

	d.holder = s.loopOn(inStack)
	for _, b := range stack[1:] {
		if b.attr("partition") == "" {
			d.holder = cmp.Or(b.attr("dm/name"), b.name()) + " is built on it"
		}
	}
	swaps, _ := os.ReadFile(filepath.Join(s.root, "proc/swaps")) // a kernel may be without swap
	for line := range strings.Lines(string(swaps)) {
		if fields := strings.Fields(line); len(fields) > 0 && inStack(fields[0]) {
			d.holder = fields[0] + " is this computer's swap"
		}
	}
	return nil
}

// loopOn names a loop device that is backed by a path of interest, as a holder. Such a device takes no exclusive claim.
func (s sysfs) loopOn(interesting func(backing string) bool) string {
	for _, b := range blockDirs(s.root, "sys/block") {
		if file := b.attr("loop/backing_file"); file != "" && interesting(file) {
			return b.node() + " is attached to it"
		}
	}
	return ""
}

// labels asks udev, which needs no privilege, and where there is no udev the disk itself.
func (s sysfs) labels(b blockDir) (labels []string) {
	known := false
	for _, volume := range append([]blockDir{b}, b.partitions()...) {
		record, err := os.ReadFile(filepath.Join(s.root, "run/udev/data/b"+volume.attr("dev")))
		known = known || err == nil
		for line := range strings.Lines(string(record)) {
			if label, ok := strings.CutPrefix(strings.TrimSpace(line), "E:ID_FS_LABEL_ENC="); ok {
				// udev writes all that is unusual as \xNN, so this is a Go string too.
				plain, _ := strconv.Unquote(`"` + label + `"`)
				labels = append(labels, cmp.Or(plain, label))
			}
		}
	}
	if known {
		return labels
	}
	f, err := os.Open(filepath.Join(s.root, b.node()))
	if err != nil {
		return nil
	}
	defer f.Close()
	volumes, _ := readVolumes(io.NewSectionReader(f, 0, b.number("size")*sector)) // a list can do without labels
	for _, v := range volumes {
		if v.Label != "" {
			labels = append(labels, v.Label)
		}
	}
	return labels
}
