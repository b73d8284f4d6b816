//go:build linux

package blockdev

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/text"
)

// Leaf is where following a path ends.
type Leaf struct {
	Medium Medium
	// Name is a whole disk's kernel name, or else describes the filesystem or file.
	Name string
	// Via lists the layers on the way, outermost first.
	Via []string
	// MountPoint is set for a network filesystem.
	MountPoint string
}

// maxLayers ends a loop file or an overlay that appears to lie on itself.
const maxLayers = 16

// Follow returns everything that holds path's data. There is always at least
// one leaf, and whatever cannot be told is an Unknown one.
func (s *System) Follow(path string) []Leaf { return s.followPath(path, nil) }

// FollowDevice is Follow for a block device.
func (s *System) FollowDevice(d Device) []Leaf { return s.followDevice(d, nil) }

// DevicesOf returns the block devices directly under m, which are several only
// for btrfs, and reports whether one that should be there has gone.
func (s *System) DevicesOf(m Mount) (devices []Device, gone bool) {
	if m.FSType == "btrfs" {
		return s.btrfsMembers(m)
	}
	if m.Major == 0 {
		return nil, false
	}
	// The numbers are believed and the source is not: it may be /dev/root, or a name since reused.
	d, ok := deviceAt(s.host(fmt.Sprintf("/sys/dev/block/%d:%d", m.Major, m.Minor)))
	if !ok {
		return nil, true
	}
	d.Name = filepath.Base(d.dir)
	return []Device{d}, false
}

// btrfsMembers goes by the source, since a btrfs mount's numbers belong to no device.
func (s *System) btrfsMembers(m Mount) (devices []Device, gone bool) {
	source, err := s.Resolve(m.Source)
	if err != nil {
		return nil, false
	}
	all, _ := filepath.Glob(s.host("/sys/fs/btrfs/*/devices"))
	for _, dir := range all {
		if slices.Contains(names(dir), filepath.Base(source)) || m.Source == "/dev/root" && len(all) == 1 {
			return linked(dir)
		}
	}
	_, present := s.ByPath(source)
	return nil, !present && m.Source != "/dev/root"
}

// linked returns the devices that a sysfs directory links to. The link to a pulled disk dangles.
func linked(dir string) (devices []Device, gone bool) {
	for _, name := range names(dir) {
		if d, ok := deviceAt(filepath.Join(dir, name)); ok {
			devices = append(devices, d)
		} else {
			gone = true
		}
	}
	return devices, gone
}

func (s *System) followPath(path string, via []string) []Leaf {
	resolved, err := s.Resolve(path)
	if err != nil || !filepath.IsAbs(path) || len(via) > maxLayers {
		return []Leaf{{Name: path}}
	}
	m := s.Holding(resolved)
	switch {
	case slices.Contains(networkTypes, m.FSType):
		return []Leaf{{Medium: Network, Name: m.FSType, Via: via, MountPoint: m.Mountpoint}}
	case slices.Contains([]string{"tmpfs", "ramfs", "devtmpfs", "rootfs"}, m.FSType):
		return []Leaf{{Medium: Memory, Name: m.FSType, Via: via}}
	case m.FSType == "overlay":
		for option := range strings.SplitSeq(m.VFSOptions, ",") {
			if upper, ok := strings.CutPrefix(option, "upperdir="); ok {
				return s.followFile(Unescape(upper), through(via, "an overlay"))
			}
		}
	}
	devices, gone := s.DevicesOf(m)
	switch {
	case gone:
		return []Leaf{{Medium: Gone, Name: m.Source, Via: via}}
	case len(devices) == 0:
		return []Leaf{{Name: m.FSType, Via: via}}
	}
	return s.followDevices(devices, via)
}

// followFile follows a path that the kernel recorded earlier. If nothing is
// there now, the file was deleted or mounted over, and the path proves nothing.
func (s *System) followFile(path string, via []string) []Leaf {
	if d, ok := s.ByPath(path); ok {
		return s.followDevice(d, via)
	}
	resolved, err := s.Resolve(path)
	if err == nil && !s.Holding(resolved).MayHang() {
		_, err = os.Lstat(s.host(resolved))
	}
	if err != nil {
		return []Leaf{{Name: path, Via: via}}
	}
	return s.followPath(path, via)
}

func (s *System) followDevice(d Device, via []string) []Leaf {
	d = d.whole()
	if len(via) > maxLayers {
		return []Leaf{{Name: d.Name}}
	}
	if file := d.attr("loop/backing_file"); file != "" {
		return s.followFile(file, through(via, d.Name))
	}
	members, gone := linked(filepath.Join(d.dir, "slaves"))
	// An md array is there to outlive a member.
	if gone && (len(members) == 0 || !text.HasPrefix(d.attr("md/level"), "raid1", "raid4", "raid5", "raid6")) {
		return []Leaf{{Medium: Gone, Name: d.Name, Via: via}}
	}
	if len(members) > 0 {
		return s.followDevices(members, through(via, d.Name))
	}
	return []Leaf{{Medium: d.medium(), Name: d.Name, Via: via}}
}

func (s *System) followDevices(devices []Device, via []string) []Leaf {
	var leaves []Leaf
	for _, d := range devices {
		leaves = append(leaves, s.followDevice(d, via)...)
	}
	return leaves
}

func through(via []string, layer string) []string { return append(slices.Clip(via), layer) }
