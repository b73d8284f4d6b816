//go:build linux

package lab

import (
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// QEMU lacks some of the Pi 4's hardware. These keep the kernel from waiting for it.
const piKernelArgs = "console=ttyAMA0 pd_ignore_unused maxcpus=1"

var piMissingDevices = []string{
	"/soc/clock@7ef00000", "/soc/interrupt-controller@7ef00100", "/soc/serial@7e215040",
	"/soc/hdmi@7ef00700", "/soc/hdmi@7ef05700", "/soc/i2c@7ef04500", "/soc/i2c@7ef09500",
}

// piArgs describes a Pi 4, without its network cards and data disks. QEMU does
// not run the Pi's firmware, so this does that job: it takes from the card what
// config.txt names.
func (vm *VM) piArgs() (program string, args []string, err error) {
	fat, err := firstPartition(vm.Card)
	if err != nil {
		return "", nil, err
	}
	boot, err := readPiConfig(fat.read)
	if err != nil {
		return "", nil, err
	}
	cmdline, err := fat.read(boot.cmdline)
	if err != nil {
		return "", nil, err
	}
	// The firmware reads one line, and knows which port serial0 is.
	cmdline, _, _ = strings.Cut(cmdline, "\n")
	cmdline = strings.ReplaceAll(strings.TrimSpace(cmdline), "console=serial0", "console=ttyAMA0")

	kernel, dtb := filepath.Join(vm.dir, "kernel"), filepath.Join(vm.dir, "board.dtb")
	if err := errors.Join(fat.copy(boot.kernel, kernel), fat.copy(boot.deviceTree, dtb)); err != nil {
		return "", nil, err
	}
	if err := adaptDeviceTree(dtb, vm.Serial); err != nil {
		return "", nil, err
	}
	args = []string{
		"-machine", "raspi4b", "-accel", "tcg,thread=single,tb-size=1024",
		"-kernel", kernel, "-dtb", dtb, "-append", cmdline + " " + piKernelArgs,
	}
	if boot.initramfs != "" {
		initramfs := filepath.Join(vm.dir, "initramfs")
		if err := fat.copy(boot.initramfs, initramfs); err != nil {
			return "", nil, err
		}
		args = append(args, "-initrd", initramfs)
	}
	if vm.cfg.CardBus == SD {
		// The board makes its own sd-card device, and fills it only from -drive.
		args = append(args, "-drive", "if=sd,driver=file,cache=unsafe,aio="+sdAIO()+",filename="+quoteOption(vm.Card))
	} else {
		args = append(args, vm.cardAttachment().args()...)
	}
	return "qemu-system-aarch64", args, nil
}

// adaptDeviceTree fits a mainline Pi 4 device tree to what QEMU emulates.
func adaptDeviceTree(dtb, serial string) error {
	const uart, sd = "/soc/serial@7e201000", "/soc/mmc@7e300000"
	edits := [][]string{
		{"-ts", dtb, "/", "serial-number", serial},
		{"-ts", dtb, "/soc/usb@7e980000", "dr_mode", "host"},
		{"-ts", dtb, "/aliases", "serial0", uart},
		{"-ts", dtb, "/chosen", "stdout-path", "serial0:115200n8"},
		// QEMU has the console where the board has Bluetooth, and the card where it has Wi-Fi.
		{"-r", dtb, uart + "/bluetooth"},
		{"-r", dtb, sd + "/wifi@1"},
		{"-d", dtb, sd, "mmc-pwrseq"},
	}
	for _, node := range piMissingDevices {
		edits = append(edits, []string{"-ts", dtb, node, "status", "disabled"})
	}
	for _, edit := range edits {
		if _, err := runTool("fdtput", edit...); err != nil {
			return fmt.Errorf("adapt the device tree, which must be a mainline kernel's: %w", err)
		}
	}
	return nil
}

// piBootFiles are paths in the boot partition.
type piBootFiles struct{ kernel, initramfs, deviceTree, cmdline string }

// readPiConfig follows config.txt as a 64-bit Pi 4 does. It shares no code with
// the builder, so as not to share its mistakes.
func readPiConfig(read func(name string) (string, error)) (piBootFiles, error) {
	defaults := piBootFiles{kernel: "kernel8.img", deviceTree: "bcm2711-rpi-4-b.dtb", cmdline: "cmdline.txt"}
	c := piConfig{read: read, files: defaults}
	if err := c.include("config.txt"); err != nil {
		return piBootFiles{}, err
	}
	f := c.files
	if suffix, ok := strings.CutPrefix(f.kernel, "kernel"); ok && c.autoInitramfs && f.initramfs == "" {
		f.initramfs = "initramfs" + strings.TrimSuffix(suffix, ".img")
	}
	for _, name := range []*string{&f.kernel, &f.initramfs, &f.deviceTree, &f.cmdline} {
		if absolute, ok := strings.CutPrefix(*name, "/"); ok {
			*name = absolute
		} else if *name != "" {
			*name = c.prefix + *name
		}
	}
	return f, nil
}

type piConfig struct {
	read          func(name string) (string, error)
	included      []string
	files         piBootFiles
	prefix        string
	autoInitramfs bool
	// A model filter is replaced by the next one; any other holds until [all].
	otherModel, filtered bool
}

func (c *piConfig) include(name string) error {
	if slices.Contains(c.included, name) {
		return fmt.Errorf("config.txt includes %s twice", name)
	}
	c.included = append(c.included, name)
	text, err := c.read(name)
	if err != nil {
		return err
	}
	for line := range strings.Lines(text) {
		words := append(strings.Fields(strings.Replace(line, "=", " ", 1)), "", "")
		switch key, value := words[0], words[1]; {
		case key == "[all]":
			c.otherModel, c.filtered = false, false
		case strings.HasPrefix(key, "[pi"), strings.HasPrefix(key, "[cm"):
			c.otherModel = key != "[pi4]"
		case strings.HasPrefix(key, "["):
			c.filtered = true
		case c.otherModel, c.filtered:
		case key == "include":
			if err := c.include(value); err != nil {
				return err
			}
		default:
			c.set(key, value)
		}
	}
	return nil
}

func (c *piConfig) set(key, value string) {
	switch key {
	case "kernel":
		c.files.kernel = value
	case "initramfs":
		c.files.initramfs = value
	case "device_tree":
		c.files.deviceTree = value
	case "cmdline":
		c.files.cmdline = value
	case "os_prefix":
		c.prefix = value
	case "auto_initramfs":
		c.autoInitramfs = value == "1"
	}
}

// fatVolume is a FAT filesystem inside an image, as mtools names it.
type fatVolume string

func firstPartition(image string) (fatVolume, error) {
	sfdisk, err := lookPath("sfdisk")
	if err != nil {
		return "", err
	}
	out, err := runTool(sfdisk, "--json", image)
	if err != nil {
		return "", err
	}
	var report struct {
		PartitionTable struct{ Partitions []struct{ Start int64 } }
	}
	if err := json.Unmarshal([]byte(out), &report); err != nil {
		return "", fmt.Errorf("read sfdisk's report on %s: %w", image, err)
	}
	if len(report.PartitionTable.Partitions) == 0 {
		return "", fmt.Errorf("%s has no partitions", image)
	}
	return fatVolume(fmt.Sprintf("%s@@%d", image, report.PartitionTable.Partitions[0].Start*512)), nil
}

func (v fatVolume) read(name string) (string, error) {
	return runTool("mtype", "-i", string(v), "::"+name)
}

func (v fatVolume) copy(name, to string) error {
	_, err := runTool("mcopy", "-n", "-i", string(v), "::"+name, to)
	return err
}
