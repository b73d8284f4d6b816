//go:build linux

// Package blockdev reads the kernel's view of disks and mounts, and follows a
// path to the devices that really hold it. It only reads, starts no program,
// and never looks inside a network filesystem, which may hang.
package blockdev

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/text"
)

// Medium is what kind of thing holds data in the end.
type Medium int

// The media. The zero value is the one that nothing should trust.
const (
	Unknown Medium = iota
	// Fixed is an SSD, a hard disk, eMMC or a virtual machine's disk.
	Fixed
	SD
	// Removable is USB media that cannot be told from a card in a reader.
	Removable
	Memory
	Network
	// Gone is a device that is still referred to but no longer answers.
	Gone
)

// Device is a disk, a partition or a virtual block device.
type Device struct {
	// Name is the kernel's name, such as sda1 or dm-0.
	Name string
	dir  string
}

var (
	// diskName leaves out eMMC's boot, rpmb and general-purpose areas, and NVMe's hidden paths.
	diskName = regexp.MustCompile(`^((sd|vd|xvd)[a-z]+|nvme\d+n\d+|mmcblk\d+)$`)
	// Some readers claim that their medium is fixed.
	readerModel = regexp.MustCompile(`(?i)card ?reader|sd/mmc|\bsd ?card|micro ?sd|multi-?card|\bcrw\b`)
	usbBus      = regexp.MustCompile(`/usb\d+/`)
	usbPort     = regexp.MustCompile(`^\d+-[\d.]+$`)
	ataBus      = regexp.MustCompile(`/ata\d+/`)
	iscsiBus    = regexp.MustCompile(`/session\d+/`)
)

// deviceAt follows a sysfs link. It reports false for a link that dangles.
func deviceAt(link string) (Device, bool) {
	dir, err := filepath.EvalSymlinks(link)
	return Device{Name: filepath.Base(link), dir: dir}, err == nil
}

func (s *System) Named(name string) (Device, bool) {
	return deviceAt(s.host("/sys/class/block/" + name))
}

// ByPath returns the device that a path under /dev, or a link to one, stands for.
func (s *System) ByPath(path string) (Device, bool) {
	node, err := s.Resolve(path)
	if err != nil || filepath.Dir(node) != "/dev" {
		return Device{}, false
	}
	return s.Named(filepath.Base(node))
}

// Devices lists the whole devices that can hold a data filesystem: disks with
// a medium in them, and LVM, LUKS, md and loop devices.
func (s *System) Devices() ([]Device, error) {
	entries, err := os.ReadDir(s.host("/sys/block"))
	if err != nil {
		return nil, fmt.Errorf("list disks: %w", err)
	}
	var devices []Device
	for _, e := range entries {
		d, ok := s.Named(e.Name())
		if ok && d.Size() > 0 && !d.offline() && (d.IsDisk() || text.HasPrefix(d.Name, "dm-", "md", "loop")) {
			devices = append(devices, d)
		}
	}
	return devices, nil
}

// SpinningUp reports whether the kernel has found a SCSI, SATA or USB disk that is not ready yet.
func (s *System) SpinningUp() bool {
	dir := s.host("/sys/class/scsi_disk")
	return slices.ContainsFunc(names(dir), func(address string) bool {
		return len(names(filepath.Join(dir, address, "device/block"))) == 0
	})
}

// Link returns the name of a link to d in /dev/disk/kind, such as by-id, or "".
func (s *System) Link(kind string, d Device) string {
	dir := "/dev/disk/" + kind + "/"
	for _, name := range names(s.host(dir)) {
		if to, ok := s.ByPath(dir + name); ok && to.Name == d.Name {
			return name
		}
	}
	return ""
}

func (d Device) Path() string { return "/dev/" + d.Name }

func (d Device) IsDisk() bool { return diskName.MatchString(d.Name) }

// Size is in bytes.
func (d Device) Size() int64 { return d.bytes("size") }

// Start is a partition's offset on its disk, in bytes.
func (d Device) Start() int64 { return d.bytes("start") }

// bytes reads a count of sectors, which in sysfs have 512 bytes whatever the disk's have.
func (d Device) bytes(attr string) int64 {
	sectors, _ := strconv.ParseInt(d.attr(attr), 10, 64)
	return sectors * 512
}

// Written changes whenever d is written to.
func (d Device) Written() string {
	const sectorsWritten = 6
	if counts := strings.Fields(d.attr("stat")); len(counts) > sectorsWritten {
		return counts[sectorsWritten]
	}
	return ""
}

func (d Device) ReadOnly() bool { return d.attr("ro") == "1" }

// Sequence changes whenever a disk or its medium is attached. It is empty before Linux 5.15.
func (d Device) Sequence() string { return d.whole().attr("diskseq") }

// Holders names the LVM, LUKS or md devices that are built on d.
func (d Device) Holders() []string { return names(filepath.Join(d.dir, "holders")) }

func (d Device) Partitions() []Device {
	var parts []Device
	for _, name := range names(d.dir) {
		part := Device{Name: name, dir: filepath.Join(d.dir, name)}
		if strings.HasPrefix(name, d.Name) && part.attr("partition") != "" {
			parts = append(parts, part)
		}
	}
	return parts
}

// Model is the maker's name for a disk, or "".
func (d Device) Model() string {
	model := d.attr("device/model")
	if model == "" {
		return d.attr("device/name")
	}
	// NVMe has no vendor text, and every SATA disk's is "ATA".
	if vendor := d.attr("device/vendor"); vendor != "" && vendor != "ATA" {
		return vendor + " " + model
	}
	return model
}

// Serial is a disk's serial number, or its USB bridge's, or "". Cheap bridges share one.
func (d Device) Serial() string {
	for _, name := range []string{"serial", "device/serial"} {
		if serial := d.attr(name); serial != "" {
			return serial
		}
	}
	const pageHeader = 4
	if page, _ := os.ReadFile(filepath.Join(d.dir, "device/vpd_pg80")); len(page) > pageHeader {
		return strings.Trim(string(page[pageHeader:]), " \x00")
	}
	for dir := d.dir; usbBus.MatchString(dir); dir = filepath.Dir(dir) {
		if usb := (Device{dir: dir}); usb.attr("idVendor") != "" {
			return usb.attr("serial")
		}
	}
	return ""
}

// USBPorts names those on the way to a disk, such as 2-1 for a hub and 2-1.3, as the kernel's log does.
func (d Device) USBPorts() []string {
	return slices.DeleteFunc(strings.Split(d.dir, "/"), func(name string) bool { return !usbPort.MatchString(name) })
}

// OnSATA reports whether the kernel itself speaks ATA to a disk, with no USB bridge or RAID controller between.
func (d Device) OnSATA() bool { return ataBus.MatchString(d.dir) }

// medium classifies a whole device that is built on no other.
func (d Device) medium() Medium {
	switch {
	case d.offline() || d.Size() == 0:
		return Gone
	case text.HasPrefix(d.Name, "zram", "ram"):
		return Memory
	case text.HasPrefix(d.Name, "nbd", "rbd") || iscsiBus.MatchString(d.dir):
		return Network
	case !d.IsDisk():
		return Unknown
	case text.HasPrefix(d.Name, "mmcblk"):
		// Cards and eMMC share a name; only the type tells them apart.
		return map[string]Medium{"SD": SD, "SDcombo": SD, "MMC": Fixed}[d.attr("device/type")]
	case usbBus.MatchString(d.dir) && (d.attr("removable") != "0" || readerModel.MatchString(d.Model())):
		return Removable
	}
	return Fixed
}

// offline reports whether the SCSI or NVMe layer has given the disk up.
func (d Device) offline() bool {
	return slices.Contains([]string{"offline", "transport-offline", "deleted", "dead"}, d.attr("device/state"))
}

// whole returns the device that a partition is part of, and any other device itself.
func (d Device) whole() Device {
	if d.attr("partition") == "" {
		return d
	}
	dir := filepath.Dir(d.dir)
	return Device{Name: filepath.Base(dir), dir: dir}
}

// attr returns a sysfs attribute, or "" where this kind of device has none.
func (d Device) attr(name string) string {
	data, _ := os.ReadFile(filepath.Join(d.dir, name))
	return strings.TrimSpace(string(data))
}

// names lists a directory that need not exist.
func names(dir string) []string {
	entries, _ := os.ReadDir(dir)
	list := make([]string, len(entries))
	for i, e := range entries {
		list[i] = e.Name()
	}
	return list
}
