//go:build linux

package lab

import (
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// qemu is the emulator that runs one boot of a VM.
type qemu struct {
	process *Process
	monitor *monitor
}

// startQEMU starts the machine paused, plugs everything in, and lets it run.
// The caller holds vm.mu.
func (vm *VM) startQEMU() (*qemu, error) {
	machineArgs := vm.pcArgs
	if vm.cfg.Machine == Pi4 {
		machineArgs = vm.piArgs
	}
	program, args, err := machineArgs()
	if err != nil {
		return nil, err
	}
	args = append(args, "-S", "-no-reboot", "-nodefaults", "-no-user-config", "-display", "none",
		"-chardev", "socket,id=monitor,fd=3", "-mon", "chardev=monitor,mode=control")
	if !vm.cfg.NoSerialPort {
		args = append(args,
			"-chardev", "file,id=console,append=on,path="+quoteOption(vm.console.path), "-serial", "chardev:console")
	}

	conn, remote, err := socketPair()
	if err != nil {
		return nil, err
	}
	q := &qemu{monitor: newMonitor(conn)}
	q.process, err = vm.spawn(program, args, remote)
	if err != nil {
		return nil, err
	}
	if err := vm.release(q); err != nil {
		// A QEMU that refused its arguments has said why.
		_ = q.process.Wait(time.Second)
		q.process.Kill()
		return nil, fmt.Errorf("%w: %w", err, q.process.ended())
	}
	return q, nil
}

// spawn adds the network cards and disks, and runs QEMU. It closes monitorSocket.
func (vm *VM) spawn(program string, args []string, monitorSocket *os.File) (*Process, error) {
	files := []*os.File{monitorSocket}
	defer func() {
		for _, f := range files {
			_ = f.Close()
		}
	}()
	for _, nic := range vm.nics {
		tap, err := nic.cable.openTap(nic.port, unix.IFF_VNET_HDR)
		if err != nil {
			return nil, fmt.Errorf("make a tap device: %w", err)
		}
		args = append(args, nic.args(3+len(files))...)
		files = append(files, tap)
	}
	if !vm.disksComeLate() {
		for _, disk := range vm.disks {
			args = append(args, disk.args()...)
		}
	}
	cmd := vm.lan.Command(program, args...)
	cmd.ExtraFiles = files
	return vm.lab.start(vm.Name+"-qemu", cmd)
}

// release lets a paused machine run, with any pulled cables still out.
func (vm *VM) release(q *qemu) error {
	m, start := q.monitor, vm.Mark()
	if err := m.execute("qmp_capabilities", nil); err != nil {
		return err
	}
	for _, nic := range vm.nics {
		if nic.unplugged {
			if err := nic.tellGuest(m); err != nil {
				return err
			}
		}
	}
	if err := m.execute("cont", nil); err != nil || !vm.disksComeLate() {
		return err
	}
	return vm.plugLate(q, start)
}

// wait waits for QEMU to end and returns the reason that it gave, if any.
func (q *qemu) wait() string {
	<-q.monitor.done
	<-q.process.done
	return q.monitor.shutdownReason
}

func socketPair() (local net.Conn, remote *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	file, remote := os.NewFile(uintptr(fds[0]), "monitor"), os.NewFile(uintptr(fds[1]), "monitor")
	defer file.Close()
	local, err = net.FileConn(file)
	if err != nil {
		_ = remote.Close()
		return nil, nil, err
	}
	return local, remote, nil
}

// quoteOption protects a value in one of QEMU's comma-separated options.
func quoteOption(value string) string { return strings.ReplaceAll(value, ",", ",,") }
