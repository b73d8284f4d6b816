//go:build linux

// Package storagetest makes up a machine in a directory: /sys, /proc and /dev
// as the kernel lays them out, with plain files for disks. The real blkid,
// wipefs, mkfs.ext4 and e2fsck run on those files; mounts are only acted out.
package storagetest

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// DiskSize is the size of every disk. The files are sparse.
const DiskSize = 64 << 20

// Bus is where a disk hangs in sysfs. The %d makes each disk's place its own.
type Bus string

const (
	SD      Bus = "platform/emmc2bus/fe340000.mmc/mmc_host/mmc0/mmc0:%04d"
	EMMC    Bus = "platform/emmc2bus/fe340000.mmc/mmc_host/mmc1/mmc1:%04d"
	USB     Bus = "pci0000:00/0000:00:14.0/usb2/2-%[1]d/2-%[1]d:1.0/host%[1]d/target%[1]d:0:0/%[1]d:0:0:0"
	SATA    Bus = "pci0000:00/0000:00:1f.2/ata%[1]d/host%[1]d/target%[1]d:0:0/%[1]d:0:0:0"
	ISCSI   Bus = "platform/host%[1]d/session%[1]d/target%[1]d:0:0/%[1]d:0:0:0"
	Virtio  Bus = "pci0000:00/0000:00:04.0/virtio%d"
	NVMe    Bus = "pci0000:00/0000:00:05.0/nvme/nvme%d"
	Virtual Bus = "virtual"
)

type Machine struct {
	// Root is the directory that stands for "/".
	Root  string
	Clock time.Time
	// Commands lists every command and unit job so far, without Root in its paths.
	Commands []string
	// Around, if set, is given each command and unit job, with the function that carries it out.
	Around func(command string, do func() error) error

	t      testing.TB
	store  string // holds the files of filesystems that are not mounted, by UUID
	serial int
	dirs   map[string]string // each device's sysfs directory
	table  mountTable
}

// New returns a machine whose root filesystem is the second partition of a
// disk, and shows in the mount table as /dev/root.
func New(t testing.TB, rootDisk string, bus Bus) *Machine {
	m := &Machine{Root: tempDir(t), store: tempDir(t), Clock: time.Unix(1000, 0), t: t, dirs: map[string]string{}}
	m.table = mountTable{t: t, root: m.Root}
	m.AddDisk(rootDisk, bus)
	m.AddPartition(rootDisk, 1)
	root := m.AddPartition(rootDisk, 2)
	m.Mount("/", m.Number(root), "/", "ext4 /dev/root rw")
	return m
}

// tempDir prefers memory, where syncing and reading the holes of a sparse disk cost nothing.
func tempDir(t testing.TB) string {
	const memory = "/dev/shm"
	var fs syscall.Statfs_t
	if syscall.Statfs(memory, &fs) != nil || fs.Bavail*uint64(fs.Bsize) < 1<<30 {
		return t.TempDir()
	}
	dir, err := os.MkdirTemp(memory, "storagetest")
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func (m *Machine) Now() time.Time { return m.Clock }

func (m *Machine) Path(path string) string { return filepath.Join(m.Root, path) }

// Write makes a file, with its parents.
func (m *Machine) Write(path, content string) {
	must(m.t, os.MkdirAll(filepath.Dir(m.Path(path)), 0o755))
	must(m.t, os.WriteFile(m.Path(path), []byte(content), 0o644))
}

// Symlink makes a link, with its parents.
func (m *Machine) Symlink(target, path string) {
	must(m.t, os.MkdirAll(filepath.Dir(m.Path(path)), 0o755))
	must(m.t, os.Symlink(target, m.Path(path)))
}

// link makes a relative link, as sysfs and udev do.
func (m *Machine) link(target, path string) {
	rel, err := filepath.Rel(filepath.Dir(path), target)
	must(m.t, err)
	m.Symlink(rel, path)
}

// Set writes one of a device's sysfs attributes.
func (m *Machine) Set(device, attribute, value string) {
	m.Write(m.dirs[device]+"/"+attribute, value+"\n")
}

func (m *Machine) Number(device string) string {
	number, err := os.ReadFile(m.Path(m.dirs[device] + "/dev"))
	must(m.t, err)
	return strings.TrimSpace(string(number))
}

// AddDisk plugs in a blank disk. Only an NVMe disk or an SD card has a serial number at first.
func (m *Machine) AddDisk(name string, bus Bus) {
	parent := "/sys/devices/" + string(bus)
	if bus != Virtual {
		parent = fmt.Sprintf(parent, m.serial)
	}
	dir := parent + "/block/" + name
	if bus == NVMe {
		dir = parent + "/" + name
	}
	m.addDevice(name, dir)
	m.link(dir, "/sys/block/"+name)
	m.Set(name, "removable", "0")
	m.Set(name, "diskseq", strconv.Itoa(m.serial))
	if bus != Virtual {
		m.link(parent, dir+"/device")
	}
	attributes := map[string]string{"vendor": "Acme    ", "model": "Disk            ", "state": "running"}
	switch bus {
	case SD:
		attributes = map[string]string{"type": "SD", "name": "SC32G", "serial": "0x1234abcd"}
	case EMMC:
		attributes = map[string]string{"type": "MMC", "name": "AJTD4R", "serial": "0x5678abcd"}
	case NVMe:
		attributes = map[string]string{"model": "Acme NVMe   ", "serial": "N" + name + "   ", "state": "live"}
	case Virtio:
		attributes = map[string]string{"vendor": "0x1af4"}
	case Virtual:
		attributes = nil
	}
	for attribute, value := range attributes {
		m.Set(name, "device/"+attribute, value)
	}
}

func (m *Machine) addDevice(name, dir string) {
	m.serial++
	m.dirs[name] = dir
	number := "259:" + strconv.Itoa(m.serial)
	m.Set(name, "dev", number)
	m.Set(name, "size", strconv.Itoa(DiskSize/512))
	m.Set(name, "ro", "0")
	m.link(dir, "/sys/class/block/"+name)
	m.link(dir, "/sys/dev/block/"+number)
	m.Write("/dev/"+name, "")
	must(m.t, os.Truncate(m.Path("/dev/"+name), DiskSize))
}

// AddPartition adds a partition, which is a file of its own, and returns its name.
func (m *Machine) AddPartition(disk string, n int) string {
	name := disk + strconv.Itoa(n)
	if strings.ContainsAny(disk[len(disk)-1:], "0123456789") {
		name = disk + "p" + strconv.Itoa(n)
	}
	m.addDevice(name, m.dirs[disk]+"/"+name)
	m.Set(name, "partition", strconv.Itoa(n))
	return name
}

// AddLayer adds an LVM, LUKS or md device on its members.
func (m *Machine) AddLayer(name string, members ...string) {
	m.AddDisk(name, Virtual)
	for _, member := range members {
		m.link(m.dirs[member], m.dirs[name]+"/slaves/"+member)
		m.link(m.dirs[name], m.dirs[member]+"/holders/"+name)
	}
}

// AddLoop attaches a loop device to a file, which it makes if need be.
func (m *Machine) AddLoop(name, file string) {
	if _, err := os.Stat(m.Path(file)); err != nil {
		m.Write(file, "")
	}
	m.AddDisk(name, Virtual)
	m.Set(name, "loop/backing_file", file)
}

func (m *Machine) AddBtrfs(uuid string, members ...string) {
	for _, member := range members {
		m.link(m.dirs[member], "/sys/fs/btrfs/"+uuid+"/devices/"+member)
	}
}

type Unplugged struct{ file, store string }

// Pull unplugs a disk that has no partitions. Its mounts stay in the table.
func (m *Machine) Pull(name string) Unplugged {
	disk := Unplugged{filepath.Join(m.store, name+"-"+m.Number(name)), m.store}
	must(m.t, os.Rename(m.Path("/dev/"+name), disk.file))
	m.removeDevice(name)
	return disk
}

// Plug plugs in a disk that was pulled from this machine or, once unmounted, from another.
func (m *Machine) Plug(name string, bus Bus, disk Unplugged) {
	m.AddDisk(name, bus)
	must(m.t, os.Rename(disk.file, m.Path("/dev/"+name)))
	if uuid := m.UUID(name); uuid != "" && disk.store != m.store {
		if err := os.Rename(filepath.Join(disk.store, uuid), filepath.Join(m.store, uuid)); !os.IsNotExist(err) {
			must(m.t, err)
		}
	}
}

func (m *Machine) removeDevice(name string) {
	for _, path := range []string{
		"/sys/dev/block/" + m.Number(name), "/sys/block/" + name, "/sys/class/block/" + name, "/dev/" + name,
		m.dirs[name],
	} {
		must(m.t, os.RemoveAll(m.Path(path)))
	}
	delete(m.dirs, name)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
