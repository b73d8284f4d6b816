//go:build linux && e2e && vm

package lab

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/prole-image/prole-image/internal/lab/labtest"
)

const bootTime = 15 * time.Minute

// loginImage copies the Debian base that an environment variable names, and lets
// root in by SSH. It leaves the builder out, so that only the lab is on trial.
func loginImage(t *testing.T, l *Lab, variable string) string {
	t.Helper()
	base := os.Getenv(variable)
	if base == "" {
		labtest.Lacking(t, "a raw Debian base in $"+variable)
	}
	dir := l.Dir()
	image := dir + "/login.img"
	_, err := copyImage(base, image)
	check(t, err)
	check(t, os.WriteFile(dir+"/keys", []byte(l.SSHKey()+"\n"), 0o600))
	hostKey, err := SSHKeyFile()
	check(t, err)

	table, err := runTool(labtest.Tool(t, "sfdisk"), "-q", "-l", "-o", "start", image)
	check(t, err)
	var rootSector int64
	_, err = fmt.Sscan(table[strings.LastIndex(table, "\n"):], &rootSector)
	check(t, err)
	debugfs := exec.Command(labtest.Tool(t, "debugfs"),
		"-w", "-f", "-", fmt.Sprintf("%s?offset=%d", image, rootSector*512))
	debugfs.Stdin = strings.NewReader(fmt.Sprintf(
		"cd /root/.ssh\nwrite %s/keys authorized_keys\ncd /etc/ssh\nwrite %s ssh_host_ed25519_key\n", dir, hostKey))
	_, err = output(debugfs)
	check(t, err)
	return image
}

func waitLogin(t *testing.T, vm *VM) {
	t.Helper()
	start := time.Now()
	check(t, vm.WaitSSH(bootTime))
	t.Logf("boot %d: SSH after %v", vm.Boots(), time.Since(start).Round(time.Second))
}

// wantOutput waits for a command's output to contain want.
func wantOutput(t *testing.T, vm *VM, command, want string) {
	t.Helper()
	err := Eventually(time.Minute, func() error {
		got, err := vm.Run(command)
		if err == nil && !strings.Contains(got, want) {
			err = fmt.Errorf("%s printed %q, want %q", command, got, want)
		}
		return err
	})
	if err != nil {
		t.Error(err)
	}
}

// tryHotplug plugs a disk in, writes to it from the guest, and pulls it.
func tryHotplug(t *testing.T, vm *VM, cfg DiskConfig) {
	t.Helper()
	cfg.Size = 1 << 20
	disk := vm.lab.Disk(cfg)
	device := "$(ls /dev/disk/by-id/*" + disk.Serial + "* | head -1)"
	vm.Plug(disk)
	wantOutput(t, vm, "lsblk -dnro size,rm "+device, map[bool]string{false: "1M 0", true: "1M 1"}[cfg.Removable])
	wantOutput(t, vm, "echo hello | dd conv=fsync,nocreat of="+device, "")
	vm.Pull(disk)
	wantOutput(t, vm, "! ls /dev/disk/by-id/*"+disk.Serial+"*", "")
	if data, _ := os.ReadFile(disk.Path); !bytes.HasPrefix(data, []byte("hello")) {
		t.Errorf("the guest's write did not reach the %s disk", disk.cfg.Bus)
	}
}

func TestPCByBIOS(t *testing.T) {
	l := newLab(t)
	lan := l.LAN(LANConfig{DHCP: true, Router: true})
	image := loginImage(t, l, "PROLE_BASE_X86")
	cold := l.Disk(DiskConfig{Bus: NVMe, BytesPerSecond: 1 << 20})
	vm := lan.VM(VMConfig{
		Name: "pc", Image: image, User: "root", Serial: "a,b", Clock: time.Unix(0, 0), Disks: []*Disk{cold},
	})
	second := vm.AddNIC(l.LAN(LANConfig{Prefix: "198.51.100.0/24", DHCP: true}))
	vm.PowerOn()
	waitLogin(t, vm)

	wantOutput(t, vm, "findmnt -no source /; cat /sys/block/mmcblk0/device/type", "mmcblk0p3\nSD")
	wantOutput(t, vm, "cat /sys/class/dmi/id/product_serial", "a,b")
	wantOutput(t, vm, "cat /sys/class/rtc/rtc0/date", "1970-01-01")
	wantOutput(t, vm, "ip -o address", second.Addr.String()+"/24")
	wantOutput(t, vm, "lsblk -dno serial /dev/nvme0n1", cold.Serial)
	wantOutput(t, vm, "mount -r /dev/disk/by-id/virtio-standin-tools /mnt && /mnt/bin/etcd --version", "etcd Version")
	for _, cfg := range []DiskConfig{{}, {Removable: true, BytesPerSecond: 1 << 20}, {Bus: Virtio}, {Bus: NVMe}} {
		tryHotplug(t, vm, cfg)
	}
	carrier := "cat $(dirname $(grep -l " + second.MAC.String() + " /sys/class/net/*/address))/carrier"
	second.LinkDown()
	wantOutput(t, vm, carrier, "0")
	second.LinkUp()
	wantOutput(t, vm, carrier, "1")

	check(t, vm.Put("/etc/sudoers.d/lab", []byte(DefaultUser+" ALL=(ALL) NOPASSWD: ALL\n"), 0o440))
	wantOutput(t, vm, "useradd -mp '*' "+DefaultUser+" && cp -r ~/.ssh ~admin && chown -R admin ~admin", "")
	vm.cfg.User = DefaultUser
	vm.shell.hangUp()
	wantOutput(t, vm, `echo "$SUDO_USER's $(id -u)"`, "admin's 0")
	_, err := vm.Run("echo why >&2; exit 3")
	exit, ok := errors.AsType[*ssh.ExitError](err)
	if !ok || exit.ExitStatus() != 3 || !strings.HasSuffix(err.Error(), ": why") {
		t.Errorf("a failed command: %v", err)
	}

	vm.qemu.process.Kill()
	_, err = vm.WaitConsole(vm.Mark(), "never", time.Hour)
	wantError(t, err, "pc died")
}

func TestPCByUEFI(t *testing.T) {
	l := newLab(t)
	image := loginImage(t, l, "PROLE_BASE_X86")
	vm := l.LAN(LANConfig{DHCP: true}).VM(VMConfig{
		Name: "pc", Machine: UEFI, CardBus: NVMe, Image: image, User: "root", NoTools: true,
	})
	vm.PowerOn()
	waitLogin(t, vm)
	wantOutput(t, vm, "ls -d /sys/firmware/efi && touch /old", "efi")
	check(t, vm.Reboot(bootTime))
	waitLogin(t, vm)
	wantOutput(t, vm, "ls /old", "/old")
	vm.PowerButton()
	check(t, vm.WaitOff(bootTime))
	if vm.Boots() != 2 {
		t.Errorf("counted %d boots, want 2", vm.Boots())
	}

	vm.Reflash(image)
	info, err := os.Stat(image)
	check(t, err)
	_, err = runTool("cmp", "-n", fmt.Sprint(info.Size()), image, vm.Card)
	check(t, err)
	mark := vm.Mark()
	vm.PowerOn()
	_, err = vm.WaitConsole(mark, "GRUB", bootTime)
	check(t, err)
	vm.PowerCut()
	_, err = vm.Run("true")
	wantError(t, err, "pc is off")
}

func TestPi4(t *testing.T) {
	l := newLab(t)
	image := loginImage(t, l, "PROLE_BASE_RPI4")
	vm := l.LAN(LANConfig{DHCP: true}).VM(VMConfig{Name: "pi", Machine: Pi4, Image: image, User: "root"})
	vm.PowerOn()
	waitLogin(t, vm)
	wantOutput(t, vm, "cat /sys/class/net/*/address", vm.MAC.String())
	wantOutput(t, vm, "cat /proc/device-tree/serial-number", vm.Serial)
	tryHotplug(t, vm, DiskConfig{})

	wantOutput(t, vm, "sed -i '1s/$/ edited=1/' /boot/firmware/cmdline.txt", "")
	mark := vm.Mark()
	check(t, vm.Reboot(bootTime))
	_, err := vm.WaitConsole(mark, `Kernel command line: .* edited=1`, bootTime)
	check(t, err)
}

// Where KVM does not work, nothing else would show that the probe can ever say yes.
func TestProbePassesOnAWorkingCPU(t *testing.T) {
	ran, err := newLab(t).probe("tcg")
	if err != nil || !ran {
		t.Errorf("the probe guest ran: %v, %v", ran, err)
	}
}
