//go:build linux

package storage

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gofrs/flock"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// A data disk is one ext4 filesystem with no partition table. That makes the
// format a single step, with no partition to wait for, and it survives a move
// between USB enclosures that report different sector sizes, which GPT does not.
//
// The filesystem ends a little before the disk does. While a format is under
// way, a stamp there names it, because model and serial number prove little:
// virtual disks may have neither, and cheap USB bridges all have the same.
const (
	blockSize    = 4096
	spareTail    = 1 << 20
	smallestDisk = 64 << 20
)

// stickUUID begins the UUID of a stick that the operator has claimed. So the consent stays with
// that filesystem alone, and a freshly flashed boot disk sees it before it mounts anything.
const stickUUID = "571c571c-571c"

func isClaimedStick(uuid string) bool { return strings.HasPrefix(uuid, stickUUID) }

// specMark is the fourth group in the UUID of a disk that was formatted while storage.data was spec. A random UUID
// never has an f there.
func specMark(spec string) string { return "f" + fmt.Sprintf("%x", sha256.Sum256([]byte(spec)))[:3] }

const specMarkAt = len("00000000-0000-0000-")

func (m *machine) newFormat(d disk, asStick bool) Format {
	record := Format{Model: d.Model(), Serial: d.Serial(), Size: d.size, UUID: string(uuid.NewUUID())}
	if m.cfg.Data != config.DataAuto {
		mark := specMark(m.cfg.Data)
		record.UUID = record.UUID[:specMarkAt] + mark + record.UUID[specMarkAt+len(mark):]
	}
	if asStick {
		record.UUID = stickUUID + record.UUID[len(stickUUID):]
	}
	return record
}

func (f Format) filesystemSize() int64 { return (f.Size - spareTail) &^ (blockSize - 1) }

func (f Format) stamp() []byte {
	return []byte("prole-image is formatting this disk as " + f.UUID + "\n")
}

// formatter makes a data disk. All its state is in the boot disk's record and in the stamp.
type formatter struct {
	host   *machine
	guard  guard
	prober *prober
}

// format erases d and makes it this node's data disk. The caller has decided that it may.
func (f formatter) format(ctx context.Context, d disk, asStick bool) (*volume, error) {
	record := f.host.newFormat(d, asStick)
	if err := f.host.updateRecord(func(c *BootRecord) { c.Format = &record }); err != nil {
		return nil, err
	}
	return f.finishFormat(ctx, d, record)
}

// resume ends the format that the boot disk records. It returns nil, and
// leaves the disks alone, unless one of them is beyond doubt that format's.
func (f formatter) resume(ctx context.Context, sys *blockdev.System, disks []disk, record Format) (*volume, error) {
	var alike []disk
	for _, d := range disks {
		if !d.IsDisk() || d.size != record.Size || d.Model() != record.Model || d.Serial() != record.Serial {
			continue
		}
		if d.unreadable != nil {
			return nil, reason.DataDiskUnusable.Errorf("%s cannot be read: %v.", d.Name, d.unreadable)
		}
		alike = append(alike, d)
		unfinished, err := f.unfinished(ctx, d, record)
		switch {
		case err != nil:
			return nil, reason.DataDiskUnusable.Errorf("%s cannot be read: %v.", d.Name, err)
		case unfinished && f.guard.refusalOf(sys, d) == "":
			return f.finishFormat(ctx, d, record)
		case d.uuid == record.UUID:
			return &d.volume, f.host.rememberData(record.UUID)
		}
	}
	if len(alike) == 1 && alike[0].zeroed && f.guard.refusalOf(sys, alike[0]) == "" {
		return f.finishFormat(ctx, alike[0], record)
	}
	return nil, nil
}

// unfinished reports whether d bears the record's stamp and has been put to no use since.
func (f formatter) unfinished(ctx context.Context, d disk, record Format) (bool, error) {
	stamp, err := f.host.readAt(d.Device, record.filesystemSize(), int64(len(record.stamp())))
	if err != nil || !bytes.Equal(stamp, record.stamp()) {
		return false, err
	}
	if d.uuid != record.UUID {
		// The partitions are wiped before their table, and any that is left must be as empty as the disk was.
		return !slices.ContainsFunc(d.volumes(), func(v volume) bool {
			return v.fsType != "" && !f.prober.lookInto(ctx, v).empty
		}), nil
	}
	// Another node may have taken the disk meanwhile. Any mount for writing sets s_mtime.
	const mountTimeOffset = 1024 + 0x2c
	mountTime, err := f.host.readAt(d.Device, mountTimeOffset, 4)
	return bytes.Equal(mountTime, make([]byte, 4)), err
}

func (f formatter) finishFormat(ctx context.Context, d disk, record Format) (*volume, error) {
	f.host.Log.Info("formatting the data disk", "disk", describe(f.host, []disk{d}), "uuid", record.UUID)
	label := f.host.newLabel()
	if err := f.makeFilesystem(ctx, d, record, label); err != nil {
		return nil, reason.DataDiskUnusable.Errorf("Formatting %s failed: %v.", d.Name, err)
	}
	made := signature{fsType: "ext4", label: label, uuid: record.UUID}
	// The record goes before the first mount, so it never names a disk that holds state.
	return &volume{Device: d.Device, signature: made}, f.host.rememberData(record.UUID)
}

func (f formatter) makeFilesystem(ctx context.Context, d disk, record Format, label string) error {
	defer f.host.keepUdevOff(ctx, d.Device)()
	if err := writeTail(f.host, d, record, record.stamp()); err != nil {
		return err
	}
	// Partitions go first: they vanish with the table.
	for _, v := range append(d.volumes()[1:], d.volume) {
		if v.fsType == "" && v.Name != d.Name {
			continue
		}
		if err := f.host.run(ctx, "wipefs", "--all", "--quiet", f.host.path(v.Path())); err != nil {
			return err
		}
	}
	// Zeroing the tables, and discarding, take minutes on a big USB disk, and some bridges hang on a discard.
	err := f.host.run(ctx, "mkfs.ext4", "-q", "-b", strconv.Itoa(blockSize), "-m", "1", "-e", "remount-ro",
		"-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard", "-L", label, "-U", record.UUID,
		f.host.path(d.Path()), strconv.FormatInt(record.filesystemSize()/blockSize, 10))
	if err != nil {
		return err
	}
	return writeTail(f.host, d, record, nil)
}

// keepUdevOff takes the lock that udev honours. Without it, udev answers each
// write by reading the partition table again, and the next program may find the
// disk busy or a partition gone. That only costs a retry, so failing to lock is no error.
func (m *machine) keepUdevOff(ctx context.Context, d blockdev.Device) (unlock func()) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	lock := flock.New(m.path(d.Path()), flock.SetFlag(os.O_RDONLY))
	if _, err := lock.TryLockContext(ctx, 50*time.Millisecond); err != nil {
		m.Log.Warn("cannot lock a disk against udev", "device", d.Path(), "error", err)
	}
	return func() { _ = lock.Close() }
}

// writeTail fills the space after the filesystem with stamp and then zeros, which also ends any backup GPT.
func writeTail(m *machine, d disk, record Format, stamp []byte) error {
	f, err := m.openExclusive(d, os.O_WRONLY)
	if err != nil {
		return err
	}
	defer f.Close()
	tail := make([]byte, record.Size-record.filesystemSize())
	copy(tail, stamp)
	if _, err := f.WriteAt(tail, record.filesystemSize()); err != nil {
		return err
	}
	return f.Sync()
}
