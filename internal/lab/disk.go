//go:build linux

package lab

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Bus is how a disk is attached.
type Bus string

const (
	SD     Bus = "sd-card" // only for the card that a machine boots from
	USB    Bus = "usb-storage"
	Virtio Bus = "virtio-blk-pci"
	NVMe   Bus = "nvme"
)

// GiB is for the sizes of disks.
const GiB = 1 << 30

// DiskConfig describes a data disk. The zero value is a blank USB disk of 8 GiB.
type DiskConfig struct {
	Bus  Bus
	Size int64
	// Image is a file whose copy the disk starts as. Size is then only a minimum.
	Image string
	// Serial shows in /dev/disk/by-id. It is made up unless set.
	Serial string
	// Removable makes a USB disk say that its medium can be taken out, as a card reader does.
	Removable bool
	// BytesPerSecond slows the disk, so that a fault can be timed to hit a write.
	BytesPerSecond int64
}

// Disk is a sparse file that can be plugged into one VM at a time.
type Disk struct {
	// Path may be read and written with outside tools while no running VM has the disk.
	Path   string
	Serial string
	cfg    DiskConfig
}

// Disk makes a disk, which is deleted with the lab.
func (l *Lab) Disk(cfg DiskConfig) *Disk {
	l.t.Helper()
	cfg.Bus = cmp.Or(cfg.Bus, USB)
	n := l.next("disk")
	d := &Disk{
		Path:   filepath.Join(l.scratch, fmt.Sprintf("disk%d.img", n)),
		Serial: cmp.Or(cfg.Serial, fmt.Sprintf("labdisk%d", n)),
		cfg:    cfg,
	}
	l.must("make a disk", d.create())
	return d
}

func (d *Disk) create() error {
	switch {
	case d.cfg.Bus == SD:
		return errors.New("only a machine's card can be SD; a card in a reader is a Removable USB disk")
	case d.cfg.Removable && d.cfg.Bus != USB:
		return errors.New("only a USB disk can be Removable")
	case d.cfg.Image != "":
		size, err := copyImage(d.cfg.Image, d.Path)
		if err != nil {
			return err
		}
		return os.Truncate(d.Path, max(size, d.cfg.Size))
	}
	if err := os.WriteFile(d.Path, nil, 0o600); err != nil {
		return err
	}
	return os.Truncate(d.Path, cmp.Or(d.cfg.Size, 8*GiB))
}

func copyImage(from, to string) (size int64, err error) {
	info, err := os.Stat(from)
	if err != nil {
		return 0, err
	}
	if info.Size() == 0 {
		return 0, fmt.Errorf("%s is empty", from)
	}
	_, err = runTool("cp", "--reflink=auto", "--sparse=always", "--remove-destination", "--", from, to)
	return info.Size(), err
}

// Plug attaches a disk, whether the machine is on or off.
func (vm *VM) Plug(d *Disk) {
	vm.lab.t.Helper()
	vm.lab.must(fmt.Sprintf("plug %s into %s", d.Serial, vm.Name), vm.locked(func() error {
		if vm.cfg.Machine == Pi4 && d.cfg.Bus != USB {
			return errors.New("a Pi takes only USB disks")
		}
		if vm.indexOf(d) >= 0 {
			return errors.New("it is plugged in already")
		}
		a := newAttachment(d, fmt.Sprintf("disk%d", vm.lab.next("attachment")))
		vm.disks = append(vm.disks, a)
		if vm.qemu == nil {
			return nil
		}
		return a.add(vm.qemu.monitor)
	}))
}

// Pull detaches a disk, whether the machine is on or off. A USB disk vanishes
// without warning. For the others QEMU needs the guest's kernel to let go, which
// it does even of a mounted disk.
func (vm *VM) Pull(d *Disk) {
	vm.lab.t.Helper()
	vm.lab.must(fmt.Sprintf("pull %s from %s", d.Serial, vm.Name), vm.locked(func() error {
		i := vm.indexOf(d)
		if i < 0 {
			return errors.New("it is not plugged in")
		}
		a := vm.disks[i]
		vm.disks = slices.Delete(vm.disks, i, i+1)
		if vm.qemu == nil {
			return nil
		}
		return a.remove(vm.qemu.monitor)
	}))
}

func (vm *VM) indexOf(d *Disk) int {
	return slices.IndexFunc(vm.disks, func(a *attachment) bool { return a.disk == d })
}

// attachment is a disk as QEMU is told of it, on its command line or its monitor alike.
type attachment struct {
	disk     *Disk
	throttle *throttleGroup
	node     blockNode
	device   blockDevice
}

type throttleGroup struct {
	Type   string `json:"qom-type"`
	ID     string `json:"id"`
	Limits struct {
		BytesPerSecond int64 `json:"bps-total"`
	} `json:"limits"`
}

type blockNode struct {
	Driver        string     `json:"driver,omitempty"`
	Name          string     `json:"node-name,omitempty"`
	Filename      string     `json:"filename,omitempty"`
	ReadOnly      bool       `json:"read-only,omitempty"`
	AIO           string     `json:"aio,omitempty"`
	Discard       string     `json:"discard,omitempty"`
	Cache         blockCache `json:"cache,omitzero"`
	ThrottleGroup string     `json:"throttle-group,omitempty"`
	File          *blockNode `json:"file,omitempty"`
}

type blockCache struct {
	NoFlush bool `json:"no-flush"`
}

type blockDevice struct {
	Driver    Bus    `json:"driver,omitempty"`
	ID        string `json:"id"`
	Bus       string `json:"bus,omitempty"`
	Drive     string `json:"drive,omitempty"`
	Serial    string `json:"serial,omitempty"`
	Removable bool   `json:"removable,omitempty"`
	BootIndex int    `json:"bootindex,omitempty"`
}

func newAttachment(d *Disk, id string) *attachment {
	// A power cut kills QEMU and not this machine, so no flush need reach a real disk.
	file := blockNode{Driver: "file", Filename: d.Path, Discard: "unmap", Cache: blockCache{NoFlush: true}}
	a := &attachment{
		disk: d,
		node: file,
		device: blockDevice{
			Driver: d.cfg.Bus, ID: id, Drive: id + "-node", Serial: d.Serial, Removable: d.cfg.Removable,
		},
	}
	if d.cfg.BytesPerSecond > 0 {
		a.throttle = &throttleGroup{Type: "throttle-group", ID: id + "-throttle"}
		a.throttle.Limits.BytesPerSecond = d.cfg.BytesPerSecond
		a.node = blockNode{Driver: "throttle", ThrottleGroup: a.throttle.ID, Discard: "unmap", File: &file}
	}
	a.node.Name = a.device.Drive
	if d.cfg.Bus == Virtio || d.cfg.Bus == NVMe {
		a.device.Bus = hotplugBus
	}
	return a
}

// cardAttachment describes the disk that the machine boots from.
func (vm *VM) cardAttachment() *attachment {
	cfg := DiskConfig{Bus: vm.cfg.CardBus, Removable: vm.cfg.CardBus == USB}
	a := newAttachment(&Disk{Path: vm.Card, cfg: cfg}, "card")
	if vm.cfg.CardBus == SD {
		a.node.AIO = sdAIO()
	} else {
		a.device.Serial, a.device.BootIndex, a.device.Bus = "labcard", 1, ""
	}
	return a
}

// sdAIO chooses how QEMU reads an SD card. It waits for each sector in turn,
// which by its thread pool costs two context switches a sector.
func sdAIO() string {
	// With no parameters, a kernel that allows the call complains only of those.
	if _, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, 1, 0, 0); errno == unix.EFAULT {
		return "io_uring"
	}
	return "threads"
}

func (a *attachment) args() []string {
	args := []string{"-blockdev", toJSON(a.node), "-device", toJSON(a.device)}
	if a.throttle != nil {
		args = append(args, "-object", toJSON(a.throttle))
	}
	return args
}

func toJSON[T blockNode | blockDevice | *throttleGroup](v T) string {
	text, _ := json.Marshal(v) // these types always encode
	return string(text)
}

func (a *attachment) add(m *monitor) error {
	if a.throttle != nil {
		if err := m.execute("object-add", a.throttle); err != nil {
			return err
		}
	}
	if err := m.execute("blockdev-add", a.node); err != nil {
		return err
	}
	return m.execute("device_add", a.device)
}

func (a *attachment) remove(m *monitor) error {
	if err := m.execute("device_del", blockDevice{ID: a.device.ID}); err != nil {
		return err
	}
	// The file is in use until the device has really gone.
	return Eventually(2*time.Minute, func() error { return m.execute("blockdev-del", blockNode{Name: a.node.Name}) })
}
