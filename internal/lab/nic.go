//go:build linux

package lab

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

// usbNetFirstByte begins the MAC that QEMU's usb-net reports to Linux, whatever it is given.
const usbNetFirstByte = 0x40

// NIC is a VM's network card.
type NIC struct {
	MAC net.HardwareAddr
	// Addr is the card's fixed lease, on a LAN with DHCP. Run dials the first card's.
	Addr netip.Addr

	vm  *VM
	lan *LAN
	// cable is where the card is plugged in: lan, or the way to a Trunk.
	cable     *LAN
	port      string
	unplugged bool // guarded by vm.mu
}

// AddNIC gives a machine that is off another network card, on any LAN of the lab.
func (vm *VM) AddNIC(lan *LAN) *NIC {
	vm.lab.t.Helper()
	if vm.ended() == nil {
		vm.lab.must("add a NIC to "+vm.Name, errors.New("its power is on"))
	}
	return vm.addNIC(lan, nil, netip.Addr{})
}

func (vm *VM) addNIC(lan *LAN, mac net.HardwareAddr, addr netip.Addr) *NIC {
	vm.lab.t.Helper()
	if len(mac) == 0 {
		mac = vm.lab.newMAC()
		if vm.cfg.Machine == Pi4 {
			mac[0] = usbNetFirstByte
		}
	}
	nic := &NIC{MAC: mac, vm: vm, lan: lan, cable: lan, port: vm.lab.newPort()}
	nic.SetAddr(addr)
	vm.mu.Lock()
	defer vm.mu.Unlock()
	vm.nics = append(vm.nics, nic)
	return nic
}

// SetAddr changes Addr, to an unused address if addr is zero. The guest moves
// when it next asks for a lease.
func (nic *NIC) SetAddr(addr netip.Addr) {
	nic.vm.lab.t.Helper()
	addr, err := nic.lan.claim(addr)
	nic.vm.lab.must("give "+nic.vm.Name+" an address", err)
	if nic.lan.dhcp != nil {
		nic.lan.Lease(nic.MAC, addr)
	}
	nic.Addr = addr
	nic.vm.shell.hangUp()
}

// LinkDown pulls the cable, and it stays out across boots. A Pi's adapter passes
// nothing then, but goes on reporting a carrier.
func (nic *NIC) LinkDown() {
	nic.vm.lab.t.Helper()
	nic.vm.lab.must("unplug "+nic.vm.Name, nic.setUnplugged(true))
}

// LinkUp puts the cable back.
func (nic *NIC) LinkUp() {
	nic.vm.lab.t.Helper()
	nic.vm.lab.must("plug in "+nic.vm.Name, nic.setUnplugged(false))
}

func (nic *NIC) setUnplugged(unplugged bool) error {
	return nic.vm.locked(func() error {
		nic.unplugged = unplugged
		if nic.vm.qemu == nil {
			return nil
		}
		return nic.tellGuest(nic.vm.qemu.monitor)
	})
}

func (nic *NIC) tellGuest(m *monitor) error {
	return m.execute("set_link", struct {
		Name string `json:"name"`
		Up   bool   `json:"up"`
	}{nic.port, !nic.unplugged})
}

// openTap makes a port on the bridge, which lasts while the file is open anywhere.
func (lan *LAN) openTap(port string, flags uint16) (tap *os.File, err error) {
	err = lan.Do(func() error {
		request, err := unix.NewIfreq(port)
		if err != nil {
			return err
		}
		request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | flags)
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
		if err != nil {
			return fmt.Errorf("open /dev/net/tun: %w", err)
		}
		// Only an attached tap can be polled.
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
		tap = os.NewFile(uintptr(fd), port)
		if err != nil {
			return err
		}
		if err := attach(port); err != nil {
			return err
		}
		return setLink(port, true)
	})
	if err != nil {
		_ = tap.Close()
		return nil, err
	}
	return tap, nil
}

// args describes the card to a QEMU that has its tap as descriptor fd.
func (nic *NIC) args(fd int) []string {
	model := "virtio-net-pci,romfile="
	if nic.vm.cfg.Machine == Pi4 {
		model = "usb-net"
	}
	return []string{
		"-netdev", fmt.Sprintf("tap,id=%s,fd=%d", nic.port, fd),
		"-device", fmt.Sprintf("%s,netdev=%s,mac=%s", model, nic.port, nic.MAC),
	}
}

func (nic *NIC) ports() []string { return []string{nic.port} }
