//go:build linux

package health

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/node/api"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	// wornAt is the percentage of its rated life from which a disk is reported.
	wornAt = 90
	// askEvery lets a disk sleep, however often `health` runs.
	askEvery = 6 * time.Hour
	// askAgainAfter spares a disk that fails to answer, since the kernel may reset it each time.
	askAgainAfter = 30 * time.Minute
)

// wear asks only eMMC, NVMe, and disks on a SATA port. SD cards tell nothing,
// and a command that is passed through a USB bridge can hang it, with the node's data behind it.
type wear struct {
	host host.Host
	// ask returns what is wrong with the NVMe or ATA drive at a path, or "".
	ask     func(path string, nvme bool) (string, error)
	answers map[string]answer
}

type answer struct {
	fault string
	err   error
	at    time.Time
}

func (w *wear) check(_ context.Context, now *api.Snapshot) (found findings) {
	disks, _, err := inUse(w.host, now)
	if err != nil {
		return findings{protocol.Unknown(reason.DiskWorn, "The node cannot %v.", err)}
	}
	for _, disk := range disks {
		switch fault, err := w.read(disk); {
		case err != nil:
			found = append(found, protocol.Unknown(reason.DiskWorn, "Cannot ask %s: %v.", describe(disk), err))
		case fault != "":
			found = append(found, protocol.Wrong(reason.DiskWorn, "%s %s.", describe(disk), fault))
		}
	}
	return found
}

func (w *wear) read(disk blockdev.Device) (string, error) {
	nvme := strings.HasPrefix(disk.Name, "nvme")
	if !nvme && !disk.OnSATA() {
		dir := "/sys/class/block/" + disk.Name + "/device/"
		return emmcFault(w.host.Read(dir+"life_time"), w.host.Read(dir+"pre_eol_info")), nil
	}
	key := disk.Name + " " + disk.Sequence()
	last := w.answers[key]
	if w.host.Due(last.at, askEvery) || last.err != nil && w.host.Due(last.at, askAgainAfter) {
		last.fault, last.err = w.ask(w.host.Path(disk.Path()), nvme)
		last.at = w.host.Monotonic()
	}
	if w.answers == nil {
		w.answers = map[string]answer{}
	}
	w.answers[key] = last
	return last.fault, last.err
}

func usedUp(percent int) string { return fmt.Sprintf("has used %d%% of its rated life", percent) }

const fewSpares = "has few spare blocks left"

// emmcFault takes estimates such as "0x02 0x0a", where 1 means up to 10% used, and the state of the spare blocks.
func emmcFault(lifeTime, preEOL string) string {
	var step int64
	for field := range strings.FieldsSeq(lifeTime) {
		n, _ := strconv.ParseInt(field, 0, 16) // 0 also is what a device says that does not tell
		step = max(step, n)
	}
	switch used := int(step-1) * 10; {
	case used >= wornAt:
		return usedUp(used)
	case preEOL == "0x02", preEOL == "0x03":
		return fewSpares
	}
	return ""
}

// page is a log or a table of a drive.
type page [512]byte

// nvmeFault reads the SMART log. Its warning of heat is left out, as that passes long before the next reading.
func nvmeFault(log *page) string {
	const spareLow, degraded, readOnly = 1 << 0, 1 << 2, 1 << 3
	switch warnings, used := log[0], int(log[5]); {
	case warnings&readOnly != 0:
		return "has made itself read-only"
	case warnings&spareLow != 0:
		return fewSpares
	case used >= wornAt:
		return usedUp(used)
	case warnings&degraded != 0:
		return "is no longer reliable"
	}
	return ""
}

// ataFault reads the tables of SMART attributes and of the maker's thresholds for them. Values count down.
func ataFault(values, thresholds *page) string {
	const first, size, entries = 2, 12, 30
	// The makers of SSDs give the percentage of life that is left in one of these.
	lifeLeft, temperatures := []byte{177, 202, 231, 233}, []byte{190, 194}
	for at := first; at < first+entries*size; at += size {
		switch id, value := values[at], values[at+3]; {
		case id == 0, value == 0, value > 253, slices.Contains(temperatures, id):
		case slices.Contains(lifeLeft, id) && value <= 100-wornAt:
			return usedUp(100 - int(value))
		case thresholds[at] == id && value <= thresholds[at+1]:
			return fmt.Sprintf("has failed its maker's threshold for the SMART attribute %d", id)
		}
	}
	return ""
}

// askDrive only reads. It opens the device without write access, so udev takes no notice.
func askDrive(path string, nvme bool) (string, error) {
	drive, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer drive.Close()
	if nvme {
		return askNVMe(drive)
	}
	return askATA(drive)
}

// ioctl also fails for a positive result, which is the status with which an NVMe drive has refused.
func ioctl[T any](drive *os.File, request uintptr, argument *T) error {
	status, _, errno := unix.Syscall(unix.SYS_IOCTL, drive.Fd(), request, uintptr(unsafe.Pointer(argument)))
	switch {
	case errno != 0:
		return errno
	case status != 0:
		return fmt.Errorf("it answers with status %#x", status)
	}
	return nil
}

// nvmeCommand is struct nvme_passthru_cmd of linux/nvme_ioctl.h.
type nvmeCommand struct {
	opcode    uint8
	_         [3]byte
	namespace uint32
	_         [4]uint32
	address   uint64
	_         uint32
	length    uint32
	word10    uint32
	_         [7]uint32
}

func askNVMe(drive *os.File) (string, error) {
	const adminCommand, getLogPage, smartLog, allNamespaces = 0xc0484e41, 0x02, 0x02, 0xffffffff
	log := new(page)
	var pinned runtime.Pinner
	pinned.Pin(log)
	defer pinned.Unpin()
	err := ioctl(drive, adminCommand, &nvmeCommand{
		opcode: getLogPage, namespace: allNamespaces, address: uint64(uintptr(unsafe.Pointer(log))),
		length: uint32(len(log)), word10: uint32(len(log)/4-1)<<16 | smartLog,
	})
	return nvmeFault(log), err
}

// ataCommand is the argument of HDIO_DRIVE_CMD, which only the kernel's own ATA driver takes.
type ataCommand struct {
	command, sector, feature, pages byte
	data                            page
}

func askATA(drive *os.File) (string, error) {
	const driveCommand, identify, smart, readValues, readThresholds = 0x031f, 0xec, 0xb0, 0xd0, 0xd1
	identity := ataCommand{command: identify, pages: 1}
	// The lowest bit of word 85 says that SMART is on.
	if err := ioctl(drive, driveCommand, &identity); err != nil || identity.data[2*85]&1 == 0 {
		return "", err
	}
	values := ataCommand{command: smart, feature: readValues, pages: 1}
	if err := ioctl(drive, driveCommand, &values); err != nil {
		return "", err
	}
	thresholds := ataCommand{command: smart, sector: 1, feature: readThresholds, pages: 1}
	err := ioctl(drive, driveCommand, &thresholds)
	return ataFault(&values.data, &thresholds.data), err
}
