//go:build linux

package health

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/node/api"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// ownPaths are on the boot disk and the data disk. A node without its storage is blocked, and says so itself.
func ownPaths(now *api.Snapshot) []string {
	if now.DataDir == "" {
		return []string{"/"}
	}
	return []string{"/", now.DataDir}
}

func requiredPaths(now *api.Snapshot) (all []string) {
	for _, mount := range now.Mounts {
		all = append(all, mount.Path)
	}
	return all
}

// The percentages in use at which a finding begins and ends. The kubelet deletes images from 85 on, and
// k3s has it evict pods at 95.
const fullFrom, fullUntil = 90, 88

type room struct {
	host  host.Host
	paths func(*api.Snapshot) []string
	// low holds the code and path of each finding.
	low map[[2]string]bool
}

func (r *room) check(_ context.Context, now *api.Snapshot) (found findings) {
	low, seen := map[[2]string]bool{}, map[unix.Fsid]bool{}
	for _, path := range r.paths(now) {
		var fs unix.Statfs_t
		if err := r.host.Statfs(r.host.Path(path), &fs); err != nil {
			found = append(found, protocol.Unknown(reason.LowSpace, "Cannot read the room at %s: %v.", path, err))
			continue
		}
		if seen[fs.Fsid] || fs.Flags&unix.ST_RDONLY != 0 {
			continue
		}
		seen[fs.Fsid] = fs.Fsid != unix.Fsid{} // NFS gives none
		check := func(code reason.Code, free, all uint64) {
			if all == 0 || free > all { // btrfs has no fixed number of inodes
				return
			}
			used, key := int(100*float64(all-free)/float64(all)), [2]string{string(code), path}
			if used >= fullFrom || r.low[key] && used >= fullUntil {
				low[key] = true
				found = append(found, protocol.Wrong(code, "The one that holds %s is at %d%%.", path, used))
			}
		}
		check(reason.LowSpace, fs.Bavail, fs.Blocks)
		check(reason.LowInodes, fs.Ffree, fs.Files)
	}
	r.low = low
	return found
}

// inUse returns the whole disks under the node's paths, and the devices that their filesystems are on.
func inUse(h host.Host, now *api.Snapshot) (disks, filesystems []blockdev.Device, _ error) {
	sys, err := blockdev.Read(h.Root)
	if err != nil {
		return nil, nil, err
	}
	for _, path := range slices.Concat(ownPaths(now), requiredPaths(now)) {
		for _, leaf := range sys.Follow(path) {
			if disk, ok := sys.Named(leaf.Name); ok && disk.IsDisk() {
				disks = append(disks, disk)
			}
		}
		mount, _ := sys.MountedAt(path)
		under, _ := sys.DevicesOf(mount)
		filesystems = append(filesystems, under...)
	}
	once := func(list []blockdev.Device) []blockdev.Device {
		slices.SortFunc(list, func(a, b blockdev.Device) int { return cmp.Compare(a.Name, b.Name) })
		return slices.Compact(list)
	}
	return once(disks), once(filesystems), nil
}

func describe(disk blockdev.Device) string {
	if model := disk.Model(); model != "" {
		return disk.Name + " (" + model + ")"
	}
	return disk.Name
}

// faults are those that the kernel has met on the disks in use.
type faults struct {
	host host.Host
	log  *kernelLog
	// used is since when each USB port has led to such a disk. What was unplugged before that was something else.
	used map[string]time.Time
}

func (f *faults) check(_ context.Context, now *api.Snapshot) (found findings) {
	disks, filesystems, mountsErr := inUse(f.host, now)
	incidents, logErr := f.log.incidents()
	if err := cmp.Or(mountsErr, logErr); err != nil {
		found = append(found, protocol.Unknown(reason.DiskErrors, "The node cannot %v.", err))
	}
	if f.used == nil {
		f.used = map[string]time.Time{}
	}
	for _, disk := range disks {
		report := func(code reason.Code, what string, t tally) {
			if t.count > 0 {
				found = append(found, protocol.Wrong(code, "%s %s %s.", describe(disk), what, t.describe(f.host)))
			}
		}
		report(reason.DiskErrors, "has had an I/O error", incidents[incident{ioError, disk.Name}])
		for _, port := range disk.USBPorts() {
			report(reason.USBResets, "was reset at port "+port, incidents[incident{usbReset, port}])
			f.used[port] = cmp.Or(f.used[port], f.host.Monotonic())
			if lost := incidents[incident{usbLost, port}]; lost.last.After(f.used[port]) {
				report(reason.USBResets, "was disconnected at port "+port, lost)
			}
		}
	}
	for _, device := range filesystems {
		// ext4 keeps this count on the disk, until e2fsck has repaired it.
		if count, _ := strconv.Atoi(f.host.Read("/sys/fs/ext4/" + device.Name + "/errors_count")); count > 0 {
			found = append(found, protocol.Wrong(reason.DiskErrors,
				"The filesystem on %s has recorded errors, %d since it was last checked.", device.Name, count))
		}
	}
	return found
}
