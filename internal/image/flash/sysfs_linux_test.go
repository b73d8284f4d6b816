package flash

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/fixture"
)

// computer is a made-up /sys, /proc, /dev and /run.
type computer struct {
	sysfs
	t      *testing.T
	mounts string
}

func newComputer(t *testing.T) *computer {
	root, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	c := &computer{sysfs: sysfs{root}, t: t}
	c.mount("0:22", "/proc", "proc")
	return c
}

func (c *computer) write(path, text string) {
	must(c.t, os.MkdirAll(filepath.Dir(filepath.Join(c.root, path)), 0o755))
	must(c.t, os.WriteFile(filepath.Join(c.root, path), []byte(text+"\n"), 0o644))
}

func (c *computer) link(path, to string) {
	must(c.t, os.MkdirAll(filepath.Dir(filepath.Join(c.root, path)), 0o755))
	must(c.t, os.Symlink(filepath.Join(c.root, to), filepath.Join(c.root, path)))
}

func (c *computer) mount(number, point, source string) {
	c.mounts += fmt.Sprintf("30 1 %s / %s rw - ext4 %s rw\n", number, point, source)
	c.write("proc/self/mountinfo", c.mounts[:len(c.mounts)-1])
}

func (c *computer) device(dir, number string, size int64) string {
	c.write(dir+"/dev", number)
	c.write(dir+"/size", fmt.Sprint(size/sector))
	c.write("dev/"+filepath.Base(dir), "")
	c.link("sys/dev/block/"+number, dir)
	return dir
}

// disk and partition return the new directory.
func (c *computer) disk(bus, name, number string, size int64) string {
	dir := c.device("sys/devices/"+bus+"/block/"+name, number, size)
	c.write(dir+"/queue/logical_block_size", "512")
	c.link("sys/block/"+name, dir)
	return dir
}

func (c *computer) partition(disk, name, number string) string {
	c.write(disk+"/"+name+"/partition", "1")
	return c.device(disk+"/"+name, number, cardSize/2)
}

func (c *computer) mapped(name, number, alias, below string) string {
	dir := c.disk("virtual", name, number, cardSize)
	c.write(dir+"/dm/name", alias)
	c.link("dev/mapper/"+alias, "dev/"+name)
	c.link(dir+"/slaves/"+filepath.Base(below), below)
	c.link(below+"/holders/"+name, dir)
	return dir
}

func laptop(t *testing.T) *computer {
	const usb = "pci0000:00/0000:00:14.0/usb2/2-1/host0"
	c := newComputer(t)
	// Root is btrfs, on LVM, on LUKS, on a USB disk.
	c.mapped("dm-1", "253:1", "vg-root",
		c.mapped("dm-0", "253:0", "crypt", c.partition(c.disk(usb, "sda", "8:0", cardSize), "sda1", "8:1")))
	c.mount("0:31", "/", "/dev/mapper/vg-root")
	c.partition(c.disk("pci", "nvme0n1", "259:0", cardSize), "nvme0n1p1", "259:1")
	c.mount("259:1", "/boot/efi", "/dev/nvme0n1p1")
	c.disk("pci", "nvme1n1", "259:2", cardSize)

	reader := c.disk(usb, "sdb", "8:16", cardSize)
	c.write(reader+"/device/vendor", "Generic ")
	c.write(reader+"/device/model", "SD/MMC          ")
	c.partition(reader, "sdb1", "8:17")
	c.write("run/udev/data/b8:17",
		"S:disk/by-label/x\nE:ID_FS_LABEL=Ann's_photos\nE:ID_FS_LABEL_ENC=Ann\\x27s\\x20photos")
	c.mount("8:17", `/media/Ann's\040photos`, "/dev/sdb1")
	c.disk(usb, "sdc", "8:32", 0)
	c.mapped("dm-2", "253:2", "backup", c.disk(usb, "sdd", "8:48", cardSize))
	c.partition(c.disk("ata1", "sde", "8:64", cardSize), "sde1", "8:65")
	c.write("proc/swaps", "Filename Type Size Used Priority\n/dev/sde1 partition 100 0 -2")
	c.write(c.disk(usb, "sr0", "11:0", cardSize)+"/removable", "1")

	card := c.disk("mmc0", "mmcblk0", "179:0", cardSize)
	c.write(card+"/device/type", "SD")
	c.write(card+"/device/name", "SC32G")
	c.write(c.disk("mmc1", "mmcblk1", "179:8", cardSize)+"/device/type", "MMC")
	return c
}

func listed(t *testing.T, sys system) (lines []string) {
	t.Helper()
	disks, err := removable(t.Context(), sys)
	must(t, err)
	for _, d := range disks {
		lines = append(lines, fmt.Sprintf("%s %q %d %q", d.Path, d.Model, d.Size/mib, d.Labels))
	}
	return lines
}

func TestLinuxListsTheRemovableDisks(t *testing.T) {
	c := laptop(t)
	// udev knows nothing of this card, so its labels are read from it.
	must(t, os.Rename(fixture.Build(t, fixture.RaspiOSTrixie), filepath.Join(c.root, "dev/mmcblk0")))
	want := []string{`/dev/mmcblk0 "SC32G" 128 ["bootfs" "rootfs"]`, `/dev/sdb "Generic SD/MMC" 128 ["Ann's photos"]`,
		`/dev/sdd "" 128 []`}
	if got := listed(t, c.sysfs); !slices.Equal(got, want) {
		t.Errorf("got %q\nwant %q", got, want)
	}
}

func TestLinuxKnowsWhatEachDiskIsUsedFor(t *testing.T) {
	disks, err := laptop(t).disks(t.Context())
	must(t, err)
	named := func(name string) Disk {
		return disks[slices.IndexFunc(disks, func(d Disk) bool { return d.Path == "/dev/"+name })]
	}
	image := &Image{Size: mib}
	for name, want := range map[string]string{
		"sda":     "system disk: it holds /\n",
		"nvme0n1": "system disk: it holds /boot/efi",
		"sdb":     `sudo umount '/media/Ann'\''s photos'`,
		"sdc":     "has no card",
		"sdd":     "backup is built on it",
		"dm-2":    "volume of /dev/sdd",
		"sde":     "/dev/sde1 is this computer's swap",
	} {
		wantError(t, named(name).refusal(image), want)
	}
	for name, fixed := range map[string]bool{"mmcblk0": false, "mmcblk1": true, "nvme1n1": true} {
		if d := named(name); d.refusal(image) != nil || d.Fixed != fixed {
			t.Errorf("%s is refused with %v, and has Fixed %t", name, d.refusal(image), d.Fixed)
		}
	}
}

func TestAFlashedCardIsEjected(t *testing.T) {
	c := newComputer(t)
	c.write(c.disk("usb1/1-1", "sda", "8:0", cardSize)+"/device/delete", "")
	c.write(c.disk("usb1/1-2", "sdb", "8:16", cardSize)+"/removable", "1")
	c.write(c.disk("ata1", "sdc", "8:32", cardSize)+"/device/delete", "")
	c.write("sys/devices/mmc0/mmc0:aaaa/type", "SD")
	c.write("sys/devices/mmc0/mmc0:aaaa/driver/unbind", "")
	c.link(c.disk("mmc0/mmc0:aaaa", "mmcblk0", "179:0", cardSize)+"/device", "sys/devices/mmc0/mmc0:aaaa")
	release := func(name string, flashed bool) error {
		dir, err := filepath.EvalSymlinks(filepath.Join(c.root, "sys/block", name))
		must(t, err)
		d, err := c.sysfs.disk(blockDir(dir))
		must(t, err)
		f, err := os.Open(filepath.Join(c.root, "dev", name))
		must(t, err)
		return blockDevice{f, d.eject}.Release(flashed)
	}
	for _, x := range []struct {
		name, file, want string
		flashed          bool
	}{
		{"sda", "delete", "\n", false},
		{"sda", "delete", "1", true},
		{"mmcblk0", "driver/unbind", "mmc0:aaaa", true},
		{"sdc", "delete", "\n", true}, // it is built in
	} {
		must(t, release(x.name, x.flashed))
		if got := string(content(t, filepath.Join(c.root, "sys/block", x.name, "device", x.file))); got != x.want {
			t.Errorf("%+v: got %q", x, got)
		}
	}
	// The file that stands for the reader takes no ioctl.
	if err := release("sdb", true); err == nil || !strings.Contains(err.Error(), "before you pull it") {
		t.Errorf("a card that stays is not warned of: %v", err)
	}
}
