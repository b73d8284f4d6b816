package flash

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"strings"

	"howett.net/plist"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// diskutil gets macOS's view of its disks from the program of that name. It is
// built everywhere, so that it can be tested anywhere.
type diskutil struct {
	run func(ctx context.Context, args ...string) ([]byte, error)
}

// macEntry is a disk, a partition or an APFS volume in `diskutil list`. An APFS
// container is listed as a disk of its own, which names the partitions that store it.
type macEntry struct {
	DeviceIdentifier, VolumeName, MountPoint    string
	Partitions, APFSVolumes, APFSPhysicalStores []macEntry
	MountedSnapshots                            []struct{ SnapshotMountPoint string }
}

type macList struct{ AllDisksAndPartitions []macEntry }

// macInfo is the answer of `diskutil info`.
type macInfo struct {
	MediaName, ParentWholeDisk, VirtualOrPhysical, BusProtocol string
	TotalSize, Size, DeviceBlockSize                           int64
	WholeDisk, Internal, RemovableMedia, WritableMedia         bool
}

var macNode = regexp.MustCompile(`^/dev/r?(disk\d+(s\d+)*)$`)

func ask[T macList | macInfo](ctx context.Context, u diskutil, verb string, args ...string) (answer T, err error) {
	out, err := u.run(ctx, append([]string{verb, "-plist"}, args...)...)
	if err == nil {
		_, err = plist.Unmarshal(out, &answer)
	}
	if err != nil {
		return answer, fmt.Errorf("diskutil %s: %w", verb, err)
	}
	return answer, nil
}

func (u diskutil) disks(ctx context.Context) (disks []Disk, err error) {
	list, err := ask[macList](ctx, u, "list")
	if err != nil {
		return nil, err
	}
	for _, entry := range list.AllDisksAndPartitions {
		if len(entry.APFSPhysicalStores) > 0 {
			continue
		}
		d, err := u.disk(ctx, list, entry.DeviceIdentifier)
		if err != nil {
			return nil, err
		}
		disks = append(disks, d)
	}
	return disks, nil
}

func (u diskutil) describe(ctx context.Context, path string, info fs.FileInfo) (d Disk, err error) {
	if info.Mode().IsRegular() {
		return fileDisk(path, info), nil
	}
	name := macNode.FindStringSubmatch(path)
	if name == nil {
		return d, notADisk(path)
	}
	list, err := ask[macList](ctx, u, "list")
	if err == nil {
		d, err = u.disk(ctx, list, name[1])
	}
	if err != nil {
		return d, hint.With(cannotTell(path, err), "check that `diskutil list` shows it")
	}
	return d, nil
}

func (u diskutil) disk(ctx context.Context, list macList, name string) (Disk, error) {
	info, err := ask[macInfo](ctx, u, "info", name)
	if err != nil {
		return Disk{}, err
	}
	d := Disk{
		Path: "/dev/" + name, Model: strings.TrimSpace(info.MediaName), Size: cmp.Or(info.TotalSize, info.Size),
		// The raw node is several times quicker, and is read past the cache.
		node: "/dev/r" + name, sectorSize: info.DeviceBlockSize, readOnly: !info.WritableMedia,
		unmount: "diskutil unmountDisk /dev/" + name,
		// A card in the built-in reader is internal too.
		Fixed: info.Internal && !info.RemovableMedia,
	}
	d.removable = !d.Fixed && info.VirtualOrPhysical != "Virtual" && info.BusProtocol != "Disk Image"
	if !info.WholeDisk {
		d.partOf = []string{"/dev/" + info.ParentWholeDisk}
		return d, nil
	}
	i := slices.IndexFunc(list.AllDisksAndPartitions, func(e macEntry) bool { return e.DeviceIdentifier == name })
	if i < 0 {
		return d, fmt.Errorf("diskutil does not list %s", name)
	}
	for _, store := range list.AllDisksAndPartitions[i].APFSPhysicalStores {
		d.partOf = append(d.partOf, "/dev/"+store.DeviceIdentifier)
	}
	list.collect(&d, list.AllDisksAndPartitions[i])
	return d, nil
}

// collect adds to d the labels and mounts of entry, and of all that is on it.
func (list macList) collect(d *Disk, entry macEntry) {
	if entry.VolumeName != "" {
		d.Labels = append(d.Labels, entry.VolumeName)
	}
	if entry.MountPoint != "" {
		d.Mounts = append(d.Mounts, entry.MountPoint)
	}
	// The running system is a snapshot of its volume.
	for _, snapshot := range entry.MountedSnapshots {
		d.Mounts = append(d.Mounts, snapshot.SnapshotMountPoint)
	}
	for _, inner := range slices.Concat(entry.Partitions, entry.APFSVolumes) {
		list.collect(d, inner)
	}
	for _, container := range list.AllDisksAndPartitions {
		isEntry := func(s macEntry) bool { return s.DeviceIdentifier == entry.DeviceIdentifier }
		if slices.ContainsFunc(container.APFSPhysicalStores, isEntry) {
			list.collect(d, container)
		}
	}
}
