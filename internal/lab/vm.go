//go:build linux

package lab

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"time"

	"github.com/gofrs/flock"
)

// Machine is the kind of computer that a VM emulates.
type Machine int

const (
	BIOS Machine = iota // an x86 PC with SeaBIOS
	UEFI                // an x86 PC with OVMF
	Pi4                 // a Raspberry Pi 4 with one core, about 900 MiB, and USB for disks and network
)

// VMConfig describes a machine. Only Name and Image are required.
type VMConfig struct {
	Name    string
	Machine Machine
	// Image is a raw disk image. The machine runs on a copy, its card.
	Image string
	// CardBus is how the card is attached: SD unless set, or Virtio under UEFI,
	// which cannot boot from SD. QEMU reads SD at about 1 MB/s, so choose Virtio
	// wherever the card is not the point. On USB it is a card in a reader.
	CardBus Bus
	// CardSize is the least size of the card, which is always a power of two.
	CardSize int64
	// Disks are plugged in from the start.
	Disks []*Disk
	// NoTools leaves out ToolsDisk, which x86 machines otherwise get as the
	// read-only /dev/disk/by-id/virtio-standin-tools.
	NoTools bool
	// NoSerialPort leaves an x86 machine with no console at all, since none has a video device.
	NoSerialPort bool

	MemoryMiB int // x86 only; 2048 unless set
	Cores     int // x86 only; 1 under emulation and 2 under KVM, unless set
	// Clock is what an x86 machine's clock says at every boot, if not the truth. A Pi has none.
	Clock time.Time

	// MAC, Serial and UUID (x86 only) are made up unless set. A Pi's MAC must begin with 40.
	MAC          net.HardwareAddr
	Serial, UUID string
	// Addr is the address that DHCP offers and Run dials; an unused one unless set.
	Addr netip.Addr
	// User is the account that Run logs in to; DefaultUser unless set.
	User string
}

// VM is a QEMU machine on a LAN. Its embedded NIC is its first.
type VM struct {
	*NIC
	Name   string
	Serial string
	// Card is the file behind the boot disk. Touch it only while the power is off.
	Card string

	lab     *Lab
	cfg     VMConfig
	dir     string
	console *logFile
	shell   shell

	mu    sync.Mutex
	nics  []*NIC
	disks []*attachment
	qemu  *qemu // nil while the power is off
	boots int
	fault error // why the power went off, unless the guest or the scenario turned it off
}

// VM adds a machine, with its power off. No more labs on this computer have
// VMs than it has cores, so the first call may wait for another to end.
func (lan *LAN) VM(cfg VMConfig) *VM {
	l := lan.lab
	l.t.Helper()
	action := "add VM " + cfg.Name
	l.must(action, cfg.check())
	if l.next("turn") == 1 {
		l.waitForTurn()
	}

	n := l.next("vm")
	cfg.Serial = cmp.Or(cfg.Serial, fmt.Sprintf("100000005eed%04x", n))
	cfg.UUID = cmp.Or(cfg.UUID, fmt.Sprintf("6c1ab000-7e57-4a11-8c0d-5eed0000%04x", n))
	if cfg.Machine == UEFI {
		cfg.CardBus = cmp.Or(cfg.CardBus, Virtio)
	}
	cfg.CardBus = cmp.Or(cfg.CardBus, SD)
	cfg.User = cmp.Or(cfg.User, DefaultUser)
	vm := &VM{Name: cfg.Name, Serial: cfg.Serial, lab: l, cfg: cfg, dir: l.Dir()}
	vm.Card = filepath.Join(vm.dir, "card.img")
	vm.console = &logFile{path: filepath.Join(l.logs, l.unique(cfg.Name+"-console")+".log")}
	vm.NIC = vm.addNIC(lan, cfg.MAC, cfg.Addr)
	l.must(action, vm.flash(cfg.Image))
	if cfg.Machine != Pi4 && !cfg.NoTools {
		l.must(action, vm.plugTools())
	}
	for _, disk := range cfg.Disks {
		vm.Plug(disk)
	}
	return vm
}

func (cfg VMConfig) check() error {
	if cfg.Name == "" || cfg.Image == "" {
		return errors.New("VMConfig needs a Name and an Image")
	}
	if cfg.Machine == UEFI && cfg.CardBus == SD {
		return errors.New("OVMF has no driver for SD cards: choose BIOS, or another CardBus")
	}
	if cfg.NoSerialPort && cmp.Or(cfg.CardBus, SD) == SD {
		return errors.New("the lab times an SD card's boot by its console: with NoSerialPort, choose another CardBus")
	}
	if cfg.Machine != Pi4 {
		return nil
	}
	if cfg.MemoryMiB != 0 || cfg.Cores != 0 || !cfg.Clock.IsZero() || cfg.UUID != "" {
		return errors.New("a Pi's MemoryMiB, Cores, Clock and UUID cannot be set")
	}
	if cfg.CardBus == Virtio || cfg.CardBus == NVMe {
		return errors.New("a Pi boots from SD or USB")
	}
	if len(cfg.MAC) > 0 && cfg.MAC[0] != usbNetFirstByte {
		return fmt.Errorf("a Pi's MAC must begin with %x, because QEMU's USB adapter reports it so", usbNetFirstByte)
	}
	return nil
}

// waitForTurn takes one of the machine-wide locks, of which there is one for each
// core. More emulated guests than that would starve each other into timeouts.
func (l *Lab) waitForTurn() {
	l.t.Helper()
	for waited := false; ; waited = true {
		for core := range runtime.NumCPU() {
			lock := flock.New(fmt.Sprintf("/run/prole-lab.%d.lock", core))
			locked, err := lock.TryLock()
			l.must("lock "+lock.Path(), err)
			if locked {
				l.onClose(func() { _ = lock.Unlock() })
				return
			}
		}
		if !waited {
			l.t.Logf("waiting for another lab's VMs to end")
		}
		time.Sleep(time.Second)
	}
}

// flash makes the card a raw copy of image: outside tools can read that, and
// it has no metadata of its own to lose in a power cut.
func (vm *VM) flash(image string) error {
	size, err := copyImage(image, vm.Card)
	if err != nil {
		return err
	}
	// QEMU takes no other size for an SD card.
	return os.Truncate(vm.Card, 1<<bits.Len64(uint64(max(size, vm.cfg.CardSize)-1)))
}

// Reflash cuts the power and replaces the card with a fresh copy of image. The
// disks and the hardware's identity stay. The power stays off.
func (vm *VM) Reflash(image string) {
	vm.lab.t.Helper()
	vm.PowerCut()
	vm.lab.must("reflash "+vm.Name, vm.flash(image))
}

// Mark returns the present end of the console's output, which runs on across boots.
func (vm *VM) Mark() Mark { return vm.console.mark() }

// Console returns the serial console's output after from, as plain text.
func (vm *VM) Console(from Mark) string { return vm.console.text(from) }

// WaitConsole waits until the console's output after from matches a regular
// expression, and returns the match and its groups. It fails at once if the
// machine is off.
func (vm *VM) WaitConsole(from Mark, pattern string, timeout time.Duration) ([]string, error) {
	return vm.console.wait(from, pattern, timeout, vm.ended)
}

func (vm *VM) ports() []string {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	var ports []string
	for _, nic := range vm.nics {
		ports = append(ports, nic.port)
	}
	return ports
}
