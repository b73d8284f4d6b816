//go:build linux

package lab

import (
	"errors"
	"fmt"
	"time"
)

// PowerOn starts the machine and returns without waiting for it to boot.
func (vm *VM) PowerOn() {
	vm.lab.t.Helper()
	vm.lab.must("power on "+vm.Name, vm.locked(func() error {
		if vm.qemu != nil {
			return errors.New("it is on already")
		}
		vm.fault = nil
		return vm.boot()
	}))
}

func (vm *VM) locked(f func() error) error {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	return f()
}

// boot starts one QEMU, which lasts for one boot. The caller holds vm.mu.
func (vm *VM) boot() error {
	q, err := vm.startQEMU()
	if err != nil {
		return err
	}
	vm.qemu = q
	vm.boots++
	// Registered after the process, so that at the lab's end no reboot can follow its death.
	vm.lab.onClose(vm.PowerCut)
	go vm.watch(q)
	return nil
}

// watch turns a guest's reboot into a new QEMU, so that a Pi reads its boot
// partition again as its firmware would.
func (vm *VM) watch(q *qemu) {
	reason := q.wait()
	vm.mu.Lock()
	defer vm.mu.Unlock()
	if vm.qemu != q {
		return // the power was cut
	}
	vm.qemu = nil
	vm.shell.hangUp()
	switch reason {
	case "guest-shutdown":
	case "guest-reset":
		vm.fault = vm.boot()
	default:
		vm.fault = q.process.ended()
	}
}

// PowerCut stops the machine with no warning to the guest. What the guest had
// not yet written to a disk is lost. It does nothing to a machine that is off.
func (vm *VM) PowerCut() {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	if vm.qemu != nil {
		vm.qemu.process.Kill()
		vm.qemu = nil
	}
	vm.shell.hangUp()
}

// PowerButton presses an x86 machine's power button, which asks the guest to shut down.
func (vm *VM) PowerButton() {
	vm.lab.t.Helper()
	vm.lab.must("press the power button of "+vm.Name, vm.locked(func() error {
		if vm.cfg.Machine == Pi4 {
			return errors.New("a Pi 4 has none")
		}
		if vm.qemu == nil {
			return errors.New("it is off")
		}
		return vm.qemu.monitor.execute("system_powerdown", nil)
	}))
}

// PlugKeyboard gives a machine that is on a USB keyboard, and with it LEDs, until its power goes off.
func (vm *VM) PlugKeyboard() {
	vm.lab.t.Helper()
	vm.lab.must("plug a keyboard into "+vm.Name, vm.locked(func() error {
		if vm.qemu == nil {
			return errors.New("it is off")
		}
		return vm.qemu.monitor.execute("device_add", blockDevice{Driver: "usb-kbd", ID: "keyboard"})
	}))
}

// Boots counts the machine's starts, whether by PowerOn or by a reboot.
func (vm *VM) Boots() int {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	return vm.boots
}

// WaitBoot waits until the machine has begun its nth boot, counting from 1.
func (vm *VM) WaitBoot(n int, timeout time.Duration) error {
	return poll(timeout, func() (bool, error) {
		if vm.Boots() >= n {
			return true, nil
		}
		if err := vm.ended(); err != nil {
			return true, err
		}
		return false, fmt.Errorf("%s has not begun boot %d%s", vm.Name, n, vm.console.tail())
	})
}

// WaitOff waits until the power is off. It is an error if QEMU failed.
func (vm *VM) WaitOff(timeout time.Duration) error {
	return poll(timeout, func() (bool, error) {
		vm.mu.Lock()
		defer vm.mu.Unlock()
		if vm.qemu == nil {
			return true, vm.fault
		}
		return false, fmt.Errorf("%s is still on%s", vm.Name, vm.console.tail())
	})
}

// ended says why the machine is off, or returns nil while it is on.
func (vm *VM) ended() error {
	return vm.locked(func() error {
		switch {
		case vm.qemu != nil:
			return nil
		case vm.fault != nil:
			return fmt.Errorf("%s died: %w%s", vm.Name, vm.fault, vm.console.tail())
		}
		return fmt.Errorf("%s is off%s", vm.Name, vm.console.tail())
	})
}
