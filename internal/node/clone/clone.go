//go:build linux

// Package clone copies the running system from its stick or SD card onto another disk.
//
// The partitions keep their numbers and their places, so the boot code can be copied as it is; root grows to the
// end. Every filesystem is made anew, with a new identity, so that the two disks are never confused.
package clone

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/program"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

const (
	workDir      = paths.RunDir + "/install"
	bootCodeSize = 440
)

// Host is the machine. Its Run sets the deadlines.
type Host struct {
	Root string
	Run  program.Runner
}

func (h Host) path(name string) string { return filepath.Join(h.Root, name) }

func (h Host) run(ctx context.Context, name string, args ...string) error {
	_, err := h.Run(ctx, name, args...)
	return err
}

type Job struct {
	host           Host
	source, target blockdev.Device
	boot           manifest.Boot
	table          table
	parts          []part
	biosGrub       bool
}

// part is a partition of the source, and its copy.
type part struct {
	partition
	// mountPoint is empty for a partition without a filesystem, such as GRUB's own.
	mountPoint string
	old, fresh identity
	// copy is the device, and dir where that is mounted meanwhile.
	copy, dir string
}

// Plan writes nothing.
func Plan(ctx context.Context, h Host, sys *blockdev.System, target blockdev.Device, boot manifest.Boot) (*Job, error) {
	for _, program := range []string{"sfdisk", "mkfs.ext4", "mkfs.vfat"} {
		if _, err := exec.LookPath(program); err != nil {
			return nil, fmt.Errorf("the system has no %s; add fdisk, e2fsprogs and dosfstools to packages", program)
		}
	}
	j := &Job{host: h, target: target, boot: boot}
	j.source, _ = sys.Named(sys.Follow("/")[0].Name) // reading its table fails, if it is not there
	table, err := h.readTable(ctx, j.source)
	if err != nil {
		return nil, err
	}
	j.table = table
	size, _ := os.ReadFile(h.path("/sys/class/block/" + target.Name + "/queue/logical_block_size"))
	if string(size) != fmt.Sprintln(j.table.SectorSize) {
		return nil, errors.New("its sectors have another size than those of the running system")
	}
	for _, p := range j.table.Partitions {
		old, err := h.identify(ctx, p.Node)
		if err != nil {
			return nil, err
		}
		found := part{partition: p, old: old}
		device, _ := sys.ByPath(p.Node)
		for _, point := range sys.MountPointsOf(device) {
			mount, _ := sys.MountedAt(point)
			if mount.Root == "/" && (found.mountPoint == "" || len(point) < len(found.mountPoint)) {
				found.mountPoint = point
			}
		}
		if known := old.Type == "ext4" || old.Type == "vfat"; old.Type != "" && (!known || found.mountPoint == "") {
			return nil, fmt.Errorf("%s holds %s; only mounted ext4 and FAT filesystems can be copied", p.Node, old.Type)
		}
		j.parts = append(j.parts, found)
	}
	slices.SortFunc(j.parts, func(a, b part) int { return cmp.Compare(a.Start, b.Start) })
	if len(j.parts) == 0 || j.parts[len(j.parts)-1].mountPoint != "/" {
		return nil, errors.New("the root partition is not the last one, so it could not grow")
	}
	return j, j.findBIOSGrub()
}

// Run erases the target.
func (j *Job) Run(ctx context.Context) (err error) {
	defer func() { err = errors.Join(err, j.unmount(ctx)) }()
	for _, step := range []func(context.Context) error{
		j.partition, j.fill, j.rename, j.unmount, j.check, j.copyBootCode, j.installGrub, j.unmount, j.handOver,
	} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (j *Job) fill(ctx context.Context) (err error) {
	for i := range j.parts {
		p := &j.parts[i]
		if p.mountPoint == "" {
			err = j.copyBytes(p.Node, p.copy, 0, p.Size*j.table.SectorSize)
		} else {
			err = j.copyFiles(ctx, p)
		}
		if err == nil {
			p.fresh, err = j.host.identify(ctx, p.copy)
		}
		if err != nil {
			return fmt.Errorf("copy %s: %w", p.Node, err)
		}
	}
	return nil
}

func (j *Job) copyFiles(ctx context.Context, p *part) error {
	h, device := j.host, j.host.path(p.copy)
	mkfs, keep := []string{"mkfs.ext4", "-q", "-F", "-E", "nodiscard", device}, "--archive"
	if p.old.Type == "vfat" {
		mkfs, keep = []string{"mkfs.vfat", device}, "--recursive"
		if p.old.Version == "FAT32" {
			mkfs = slices.Insert(mkfs, 1, "-F", "32")
		}
	}
	if err := h.run(ctx, mkfs[0], mkfs[1:]...); err != nil {
		return err
	}
	if err := j.mount(ctx, p); err != nil {
		return err
	}
	// A bind shows what other mounts hide, such as the bare mount points, and nothing that is mounted.
	view := h.path(filepath.Join(workDir, "source"))
	err := errors.Join(atomicfile.MkdirAll(view, 0o700),
		h.run(ctx, "mount", "--bind", "--make-private", h.path(p.mountPoint), view))
	if err != nil {
		return err
	}
	err = h.run(ctx, "cp", keep, "--no-target-directory", view, p.dir)
	// The system's own files change as it runs, so only the node's are compared.
	if _, absent := os.Stat(view + paths.DataDir); err == nil && absent == nil {
		err = livefs.Compare(ctx, h.Run, view+paths.DataMount, p.dir+paths.DataMount)
	}
	return errors.Join(err, h.run(ctx, "umount", view))
}

func (j *Job) mount(ctx context.Context, p *part) error {
	dir := j.host.path(filepath.Join(workDir, filepath.Base(p.copy)))
	if err := atomicfile.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if err := j.host.run(ctx, "mount", "-t", p.old.Type, j.host.path(p.copy), dir); err != nil {
		return err
	}
	p.dir = dir
	return nil
}

func (j *Job) unmount(ctx context.Context) (err error) {
	for i, p := range j.parts {
		if p.dir != "" {
			err = errors.Join(err, j.host.run(context.WithoutCancel(ctx), "umount", p.dir))
			j.parts[i].dir = ""
		}
	}
	return err
}

func (j *Job) check(ctx context.Context) error {
	return j.host.run(ctx, "e2fsck", "-fn", j.host.path(j.parts[len(j.parts)-1].copy))
}

// copyBootCode copies what a BIOS runs: the start of sector 0, and under an MBR the gap before the first partition.
func (j *Job) copyBootCode(context.Context) error {
	if sector := j.table.SectorSize; j.table.Label == "dos" {
		if err := j.copyBytes(j.source.Path(), j.target.Path(), sector, (j.parts[0].Start-1)*sector); err != nil {
			return err
		}
	}
	return j.copyBytes(j.source.Path(), j.target.Path(), 0, bootCodeSize)
}

func (j *Job) copyBytes(from, to string, offset, length int64) error {
	source, err := os.Open(j.host.path(from))
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.OpenFile(j.host.path(to), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = io.Copy(io.NewOffsetWriter(target, offset), io.NewSectionReader(source, offset, length))
	return errors.Join(err, target.Sync(), target.Close())
}

// table is a partition table, as sfdisk prints it.
type table struct {
	Label      string
	FirstLBA   int64
	SectorSize int64
	Partitions []partition
}

type partition struct {
	Node        string
	Start, Size int64
	Type        string
	Bootable    bool
}

func (h Host) readTable(ctx context.Context, disk blockdev.Device) (table, error) {
	var dump struct{ PartitionTable table }
	out, err := h.Run(ctx, "sfdisk", "--json", h.path(disk.Path()))
	if err == nil {
		err = json.Unmarshal(out, &dump)
	}
	if err != nil {
		return table{}, fmt.Errorf("read the partition table of %s: %w", disk.Name, err)
	}
	return dump.PartitionTable, nil
}

// script leaves out every identifier, so that sfdisk makes new ones, and the size of root.
func (j *Job) script() string {
	text := "label: " + j.table.Label + "\n"
	if j.table.FirstLBA > 0 {
		text += fmt.Sprintln("first-lba:", j.table.FirstLBA)
	}
	for _, p := range j.parts {
		// sfdisk takes a partition's number from the end of its name.
		text += fmt.Sprintf("%s : start=%d, type=%s", p.Node, p.Start, p.Type)
		if p.mountPoint != "/" {
			text += fmt.Sprint(", size=", p.Size)
		}
		if p.Bootable {
			text += ", bootable"
		}
		text += "\n"
	}
	return text
}

func (j *Job) partition(ctx context.Context) error {
	h, script := j.host, j.host.path(workDir+"/table")
	if _, err := atomicfile.Write(script, []byte(j.script()), 0o600); err != nil {
		return err
	}
	const command = `sfdisk --quiet --lock --wipe always --wipe-partitions always "$0" <"$1" && udevadm settle`
	if err := h.run(ctx, "sh", "-c", command, h.path(j.target.Path()), script); err != nil {
		return err
	}
	made, err := h.readTable(ctx, j.target)
	if err != nil {
		return err
	}
	for i, p := range j.parts {
		at := slices.IndexFunc(made.Partitions, func(m partition) bool { return m.Start == p.Start })
		if at < 0 {
			return fmt.Errorf("sfdisk has made no partition for %s", p.Node)
		}
		j.parts[i].copy = made.Partitions[at].Node
	}
	return nil
}

// identity is all by which a system may name a partition.
type identity struct{ Type, Version, UUID, Label, PartUUID string }

func (h Host) identify(ctx context.Context, device string) (id identity, _ error) {
	out, err := h.Run(ctx, "blkid", "--probe", "--output", "export", h.path(device))
	fields := map[string]*string{
		"TYPE": &id.Type, "VERSION": &id.Version, "UUID": &id.UUID, "LABEL": &id.Label,
		"PART_ENTRY_UUID": &id.PartUUID,
	}
	for line := range strings.Lines(string(out)) {
		if key, value, _ := strings.Cut(strings.TrimSpace(line), "="); fields[key] != nil {
			*fields[key] = value
		}
	}
	return id, err
}
