//go:build linux

package clone

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
)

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
