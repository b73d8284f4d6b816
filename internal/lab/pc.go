//go:build linux

package lab

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"time"
)

const (
	pcEmulator = "qemu-system-x86_64"
	// hotplugBus is a PCI bridge, since q35's root bus takes no device while running.
	hotplugBus = "hotplug"
	ovmfDir    = "/usr/share/OVMF"
	// emulatedCPU has the AES and SHA instructions, with which Go's TLS and hashes run
	// several times faster than on qemu64. A fifth level of page tables would only cost,
	// and the "fast" string instructions are emulated a byte at a time.
	emulatedCPU = "max,la57=off,svm=off,erms=off,fsrm=off,fsrs=off,fsrc=off,fzrm=off"
)

// pcArgs describes an x86 machine, without its network cards and data disks.
func (vm *VM) pcArgs() (program string, args []string, err error) {
	cfg := vm.cfg
	kvm, err := vm.lab.kvmWorks()
	if err != nil {
		return "", nil, err
	}
	// With one core, the translator needs neither barriers nor atomic instructions.
	accel, cpu, cores := "tcg,tb-size=1024", emulatedCPU, 1
	if kvm {
		accel, cpu, cores = "kvm", "host", 2
	}
	clock := "utc"
	if !cfg.Clock.IsZero() {
		clock = cfg.Clock.UTC().Format("2006-01-02T15:04:05")
	}
	args = []string{
		// Without graphics, the firmware and GRUB write to the serial port.
		"-machine", fmt.Sprintf("q35,graphics=%t,sata=off,smbus=off,i8042=off,vmport=off", cfg.NoSerialPort),
		"-accel", accel, "-cpu", cpu, "-smp", strconv.Itoa(cmp.Or(cfg.Cores, cores)),
		"-m", strconv.Itoa(cmp.Or(cfg.MemoryMiB, 2048)),
		"-rtc", "base=" + clock,
		"-uuid", cfg.UUID, "-smbios", "type=1,serial=" + quoteOption(cfg.Serial),
		"-device", "virtio-rng-pci",
		"-device", "qemu-xhci",
		"-device", "pci-bridge,chassis_nr=1,shpc=off,id=" + hotplugBus,
	}
	if cfg.CardBus == SD {
		args = append(args, "-device", "sdhci-pci,sd-spec-version=3")
	}
	args = append(args, vm.cardAttachment().args()...)

	if cfg.Machine == UEFI {
		firmware, err := vm.uefiArgs()
		if err != nil {
			return "", nil, err
		}
		args = append(args, firmware...)
	}
	return pcEmulator, args, nil
}

func (vm *VM) plugTools() error {
	image, err := ToolsDisk()
	if err != nil {
		return err
	}
	tools := newAttachment(&Disk{Path: image, Serial: "standin-tools", cfg: DiskConfig{Bus: Virtio}}, "tools")
	tools.node.ReadOnly = true
	vm.disks = append(vm.disks, tools)
	return nil
}

// disksComeLate reports whether other disks must be hidden from the firmware.
// SeaBIOS tries only its first disk, ranks SD after USB and virtio, and QEMU has
// no boot index for an SD card.
func (vm *VM) disksComeLate() bool {
	return vm.cfg.Machine == BIOS && vm.cfg.CardBus == SD && len(vm.disks) > 0
}

// plugLate adds the disks once SeaBIOS has chosen the card, while GRUB is still
// loading, so that the kernel finds them there from the start.
func (vm *VM) plugLate(q *qemu, from Mark) error {
	if _, err := vm.console.wait(from, "Booting from", 2*time.Minute, q.process.ended); err != nil {
		return err
	}
	if err := q.monitor.execute("stop", nil); err != nil {
		return err
	}
	for _, disk := range vm.disks {
		if err := disk.add(q.monitor); err != nil {
			return err
		}
	}
	return q.monitor.execute("cont", nil)
}

// uefiArgs gives the machine OVMF, with variables that last as long as the VM.
func (vm *VM) uefiArgs() ([]string, error) {
	vars := filepath.Join(vm.dir, "uefi-vars.fd")
	if _, err := os.Stat(vars); err != nil {
		if _, err := copyImage(ovmfDir+"/OVMF_VARS_4M.fd", vars); err != nil {
			return nil, fmt.Errorf("UEFI needs the ovmf package: %w", err)
		}
	}
	return []string{
		"-drive", "if=pflash,format=raw,readonly=on,file=" + ovmfDir + "/OVMF_CODE_4M.fd",
		"-drive", "if=pflash,format=raw,file=" + quoteOption(vars),
	}, nil
}

// kvmWorks reports whether a guest has been seen to run under KVM since this
// computer started. Under some hypervisors /dev/kvm opens and every guest dies.
func (l *Lab) kvmWorks() (bool, error) {
	if runtime.GOARCH != "amd64" {
		return false, nil
	}
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return false, err
	}
	verdict, err := cached("kvm-"+strings.TrimSpace(string(bootID)), func(path string) error {
		ran, err := l.probe("kvm")
		if err != nil {
			return err
		}
		return os.WriteFile(path, []byte(strconv.FormatBool(ran)), 0o644)
	})
	if err != nil {
		return false, err
	}
	text, err := os.ReadFile(verdict)
	return string(text) == "true", err
}

// probe reports whether a boot sector gets through a long loop under an accelerator.
// A KVM without hardware support passes the firmware by interpreting each
// instruction, and would need minutes for the loop; it cannot run a stock kernel.
func (l *Lab) probe(accel string) (bool, error) {
	const value, status = 0x2a, 0x2a<<1 | 1 // isa-debug-exit makes the one into the other
	sector := make([]byte, 1<<20)
	copy(sector, []byte{
		0x66, 0xb9, 0, 0, 0, 0x20, // mov ecx, 1<<29
		0x66, 0x49, 0x75, 0xfc, // dec ecx; jnz back
		0xb0, value, 0xe6, 0xf4, // mov al, value; out 0xf4, al
	})
	copy(sector[510:], []byte{0x55, 0xaa})
	disk := filepath.Join(l.scratch, l.unique("probe"))
	if err := os.WriteFile(disk, sector, 0o600); err != nil {
		return false, err
	}
	p, err := l.start("probe-"+accel, exec.Command(pcEmulator, "-machine", "q35", "-accel", accel, "-cpu", "max",
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none",
		"-device", "isa-debug-exit,iobase=0xf4", "-drive", "if=virtio,format=raw,file="+quoteOption(disk)))
	if err != nil {
		return false, err
	}
	defer p.Kill()
	exit, exited := errors.AsType[*exec.ExitError](p.Wait(10 * time.Second))
	return exited && exit.ExitCode() == status, nil
}
