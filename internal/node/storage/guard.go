//go:build linux

package storage

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// guard has the rules for where data may be. It only reads, starts no program and keeps no state, so it needs no lock.
type guard struct{ host *machine }

// Guard reports why k3s may not run, or nil. It needs no earlier call in the same process.
func (m *Manager) Guard() error { return m.guard.checkAll() }

func (g guard) checkAll() error {
	sys, saved, err := g.host.look()
	if err != nil {
		return err
	}
	if err := g.checkMounts(sys, saved); err != nil {
		return err
	}
	if err := g.checkPaths(sys, saved); err != nil {
		return err
	}
	return g.checkDetours(sys)
}

// Health reports a data disk that is missing, read-only or full. It writes nothing.
func (m *Manager) Health() error {
	sys, saved, err := m.host.look()
	if err != nil {
		return err
	}
	if err := m.guard.checkData(sys, saved); err != nil {
		return err
	}
	return m.guard.checkRoom(sys, paths.DataMount)
}

func (g guard) checkRoom(sys *blockdev.System, dir string) error {
	mount := holding(sys, dir)
	device := deviceName(sys, mount)
	if mount.ReadOnly() {
		return reason.DataDiskReadOnly.Errorf("%s takes no writes.", device)
	}
	var st syscall.Statfs_t
	if err := g.host.statfs(g.host.path(dir), &st); err != nil {
		return fmt.Errorf("read the free space of %s: %w", device, err)
	}
	// Writes begin to fail a little before either count reaches zero.
	const fewBytes, fewInodes = 32 << 20, 64
	if st.Bavail < min(fewBytes/uint64(st.Bsize), st.Blocks/50) {
		return reason.DataDiskFull.Errorf("%s has no space left.", device)
	}
	// btrfs has no fixed number of inodes, and reports none.
	if st.Files > 0 && st.Ffree < fewInodes {
		return reason.DataDiskFull.Errorf("%s has no inodes left.", device)
	}
	return nil
}

func (m *machine) look() (*blockdev.System, BootRecord, error) {
	saved, err := m.readRecord()
	if err != nil {
		return nil, saved, err
	}
	sys, err := blockdev.Read(m.Root)
	return sys, saved, err
}

// checkMounts checks everything that Mount puts in place.
func (g guard) checkMounts(sys *blockdev.System, saved BootRecord) error {
	if err := g.checkData(sys, saved); err != nil {
		return err
	}
	for _, b := range paths.Binds {
		if err := g.checkBind(sys, b); err != nil {
			return err
		}
	}
	return g.checkRequired(sys)
}

func (g guard) checkRequired(sys *blockdev.System) error {
	for _, required := range g.host.cfg.Mounts {
		if _, ok := sys.MountedAt(required.Path); !ok {
			return reason.MountMissing.Errorf("Nothing is mounted at %s.", required.Path)
		}
		if err := g.checkPath(sys, required.Path); err != nil {
			return err
		}
	}
	return nil
}

// checkData checks that paths.DataMount is the filesystem that the boot disk remembers.
func (g guard) checkData(sys *blockdev.System, saved BootRecord) error {
	if saved.DataUUID == "" && !saved.OnRoot {
		return cmp.Or(g.checkMedia(sys, "The root filesystem", sys.Follow(paths.BootDiskDir)), missing(saved))
	}
	if _, mounted := sys.MountedAt(paths.DataMount); !mounted && !saved.OnRoot || pulled(sys) {
		return missing(saved)
	}
	if err := g.checkPath(sys, paths.DataMount); err != nil {
		return err
	}
	mark, err := g.host.readMarker(paths.DataMarker, deviceName(sys, holding(sys, paths.DataMount)))
	if errors.Is(err, fs.ErrNotExist) || err == nil && mark.UUID != saved.DataUUID {
		return missing(saved)
	}
	return err
}

func (g guard) checkBind(sys *blockdev.System, b paths.Bind) error {
	got, ok := sys.MountedAt(b.Target)
	if !ok {
		return reason.MountMissing.Errorf("%s is not mounted from the data disk.", b.Target)
	}
	if err := g.checkPath(sys, b.Target); err != nil {
		return err
	}
	dir, err := sys.Resolve(paths.DataMount)
	if err != nil {
		return err
	}
	data := sys.Holding(dir)
	top := filepath.Join(data.Root, strings.TrimPrefix(dir, data.Mountpoint))
	want := filepath.Join(top, strings.TrimPrefix(b.Source, paths.DataMount))
	if got.Major != data.Major || got.Minor != data.Minor || got.Root != want {
		return reason.MountMissing.Errorf("%s should be %s, but is %s of %s.",
			b.Target, b.Source, got.Root, deviceName(sys, got))
	}
	return nil
}

func (g guard) checkPath(sys *blockdev.System, path string) error {
	return g.checkMedia(sys, path, sys.Follow(path))
}

// checkMedia is the device check: it refuses what, unless every one of its leaves may hold data.
func (g guard) checkMedia(sys *blockdev.System, what string, leaves []blockdev.Leaf) error {
	for _, leaf := range leaves {
		name := leaf.Name
		if len(leaf.Via) > 0 {
			name += ", through " + strings.Join(leaf.Via, " and ")
		}
		switch leaf.Medium {
		case blockdev.Fixed:
		case blockdev.SD:
			if !g.host.cfg.AllowSD {
				return reason.DataOnSD.Errorf("%s is on the SD card %s.", what, name)
			}
		case blockdev.Removable:
			if !g.host.cfg.AllowSD && !g.runsOnClaimedStick(sys, leaf) {
				return reason.DataOnRemovable.Errorf("%s is on the removable USB medium %s.", what, name)
			}
		case blockdev.Memory:
			return reason.DataNotDurable.Errorf("%s is on %s.", what, name)
		case blockdev.Network:
			if !g.isRequired(sys, leaf.MountPoint) && !g.isRequired(sys, what) {
				return reason.DataUnknownDevice.Errorf(
					"%s is on the network (%s), and storage.mounts does not list it.", what, name)
			}
		case blockdev.Gone:
			return reason.MountMissing.Errorf("%s is on %s, which has gone.", what, name)
		default:
			return reason.DataUnknownDevice.Errorf("%s is on %s.", what, name)
		}
	}
	return nil
}

// runsOnClaimedStick reports whether leaf is the data disk, and was claimed as a stick.
func (g guard) runsOnClaimedStick(sys *blockdev.System, leaf blockdev.Leaf) bool {
	saved, _ := g.host.readRecord() // one that cannot be read has claimed nothing
	_, mounted := sys.MountedAt(paths.DataMount)
	return mounted && isClaimedStick(saved.DataUUID) && sys.Follow(paths.DataMount)[0].Name == leaf.Name
}

func (g guard) isRequired(sys *blockdev.System, path string) bool {
	return slices.ContainsFunc(g.host.cfg.Mounts, func(required config.Mount) bool {
		resolved, err := sys.Resolve(required.Path)
		return required.Path == path || err == nil && resolved == path
	})
}

// pulled reports whether the data mount or a bind has outlived its disk.
// systemd may have taken down some of them and not the others.
func pulled(sys *blockdev.System) bool {
	points := append(slices.Concat(boundDirs(sys), bindTargets()), paths.DataMount)
	return slices.ContainsFunc(points, func(point string) bool { return dead(sys, point) })
}

func bindTargets() (dirs []string) {
	for _, b := range paths.Binds {
		dirs = append(dirs, b.Target)
	}
	return dirs
}

func dead(sys *blockdev.System, path string) bool { return isOn(sys.Follow(path), blockdev.Gone) }

func isOn(leaves []blockdev.Leaf, media ...blockdev.Medium) bool {
	return slices.ContainsFunc(leaves, func(l blockdev.Leaf) bool { return slices.Contains(media, l.Medium) })
}

// missing has one detail from the moment a disk is pulled until it is back.
func missing(saved BootRecord) error {
	if saved.DataUUID == "" {
		return reason.DataDiskMissing.Errorf("No data disk is set up at %s.", paths.DataMount)
	}
	return reason.DataDiskMissing.Errorf("Waiting for the filesystem with UUID %s.", saved.DataUUID)
}

// holding returns the mount that path is on, after links.
func holding(sys *blockdev.System, path string) blockdev.Mount {
	mount, _ := sys.MountedAt(path)
	return mount
}

// deviceName gives the true name of what is mounted, where the table may say /dev/root.
func deviceName(sys *blockdev.System, mount blockdev.Mount) string {
	if devices, _ := sys.DevicesOf(mount); len(devices) > 0 {
		return devices[0].Path()
	}
	return mount.Source
}

// CheckDir refuses a directory on a medium that may not hold data.
func (m *Manager) CheckDir(dir string) error {
	sys, err := blockdev.Read(m.host.Root)
	if err != nil {
		return err
	}
	return m.guard.checkPath(sys, dir)
}

const (
	k3sDir       = "/var/lib/rancher/k3s"
	datastoreDir = k3sDir + "/server/db"
)

// linkDirs are searched for links, as are the bind targets. Deeper down are
// images and volumes: too many files to read every few seconds, and a link
// that a pod makes must not be able to stop the node.
var linkDirs = []string{
	k3sDir, k3sDir + "/agent", k3sDir + "/agent/containerd", k3sDir + "/storage", k3sDir + "/server",
	datastoreDir, datastoreDir + "/etcd", datastoreDir + "/etcd/member", paths.DataDir, paths.NodeDir,
}

// workload matches the places at and under which the kubelet and containerd make their own mounts.
var workload = regexp.MustCompile(`^(/var/lib/kubelet/(pods/[^/]+|plugins)|` +
	k3sDir + `/agent/containerd/(tmpmounts|[^/]+/[^/]+))/[^/]`)

// checkDetours applies the device check to the mounts and links that lead data away from the data disk.
func (g guard) checkDetours(sys *blockdev.System) error {
	for _, dir := range append(bindTargets(), linkDirs...) {
		resolved, err := sys.Resolve(dir)
		if err != nil {
			return err
		}
		for _, point := range sys.MountPointsUnder(resolved) {
			path := asK3sSeesIt(dir + strings.TrimPrefix(point, resolved))
			if workload.MatchString(path) {
				continue
			}
			if err := g.checkPath(sys, path); err != nil {
				return err
			}
		}
		if !sys.Holding(resolved).MayHang() {
			if err := g.checkLinks(sys, dir, resolved); err != nil {
				return err
			}
		}
	}
	return nil
}

// asK3sSeesIt maps a path under a bind's source to its target. A shared bind lists each mount under both.
func asK3sSeesIt(path string) string {
	for _, b := range paths.Binds {
		if blockdev.Within(path, b.Source) {
			return b.Target + strings.TrimPrefix(path, b.Source)
		}
	}
	return path
}

func (g guard) checkLinks(sys *blockdev.System, dir, resolved string) error {
	entries, err := os.ReadDir(g.host.path(resolved))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("look for links in %s: %w", dir, err)
	}
	for _, e := range entries {
		if e.Type() != fs.ModeSymlink {
			continue
		}
		link := filepath.Join(dir, e.Name())
		// Outside the datastore, a link to a single file is a setting and not a place for data.
		if err := g.checkPath(sys, link); err != nil && (blockdev.Within(dir, datastoreDir) || !g.isFile(sys, link)) {
			return err
		}
	}
	return nil
}

func (g guard) isFile(sys *blockdev.System, path string) bool {
	resolved, err := sys.Resolve(path)
	if err != nil || sys.Holding(resolved).MayHang() {
		return false
	}
	info, err := os.Lstat(g.host.path(resolved))
	return err == nil && !info.IsDir()
}
