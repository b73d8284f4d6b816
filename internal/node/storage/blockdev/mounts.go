//go:build linux

package blockdev

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"

	"github.com/prole-image/prole-image/internal/lib/symlink"
	"github.com/prole-image/prole-image/internal/lib/text"
)

// System is a machine with its mount table as it was at one moment.
// All paths that go in and come out are the machine's own, without the root.
type System struct {
	root   string
	mounts []Mount
	top    Mount
	// children holds, by mount ID, the mounts made on that mount.
	children map[int][]Mount
}

type Mount struct{ *mountinfo.Info }

// Read takes the mount table of the machine whose /proc, /sys and /dev are under root.
func Read(root string) (*System, error) {
	s := &System{root: root, children: map[int][]Mount{}}
	table, readErr := os.ReadFile(s.host("/proc/self/mountinfo"))
	infos, parseErr := mountinfo.GetMountsFromReader(bytes.NewReader(table), nil)
	if err := errors.Join(readErr, parseErr); err != nil {
		return nil, fmt.Errorf("read the mount table: %w", err)
	}
	listed := map[int]bool{}
	for _, info := range infos {
		listed[info.ID] = true
	}
	for _, info := range infos {
		m := Mount{info}
		s.mounts = append(s.mounts, m)
		if listed[m.Parent] && m.Parent != m.ID {
			s.children[m.Parent] = append(s.children[m.Parent], m)
		} else if m.Mountpoint == "/" {
			s.top = m
		}
	}
	if s.top.Info == nil {
		return nil, errors.New("read the mount table: it has no root")
	}
	return s, nil
}

func (s *System) host(path string) string { return filepath.Join(s.root, path) }

func Within(path, dir string) bool {
	rest, ok := strings.CutPrefix(path, dir)
	return ok && (rest == "" || rest[0] == '/' || dir == "/")
}

// Holding returns the mount that a resolved path is on. It descends as the
// kernel does, so a mount that a later one covers is never the answer.
func (s *System) Holding(path string) Mount {
	at := s.top
	for {
		var next Mount
		for _, m := range s.children[at.ID] {
			if Within(path, m.Mountpoint) && (next.Info == nil || len(m.Mountpoint) <= len(next.Mountpoint)) {
				next = m
			}
		}
		if next.Info == nil {
			return at
		}
		at = next
	}
}

// MountedAt returns the topmost mount whose mount point is path, after links.
// Where there is none, or only an automount trigger, it reports false with the mount that path is on.
func (s *System) MountedAt(path string) (Mount, bool) {
	if resolved, err := s.Resolve(path); err == nil {
		path = resolved
	}
	m := s.Holding(path)
	return m, m.Mountpoint == path && m.FSType != "autofs"
}

func (s *System) Mounts() []Mount { return s.mounts }

func (s *System) MountPointsUnder(dir string) []string {
	var points []string
	for _, m := range s.mounts {
		if Within(m.Mountpoint, dir) {
			points = append(points, m.Mountpoint)
		}
	}
	return points
}

func (s *System) MountPointsOf(d Device) []string {
	var points []string
	for _, m := range s.mounts {
		if devices, _ := s.DevicesOf(m); slices.Contains(devices, d) {
			points = append(points, m.Mountpoint)
		}
	}
	return points
}

// Resolve follows the links in an absolute path. Whatever does not exist, or
// lies on a filesystem that may hang, is taken as it is spelled.
func (s *System) Resolve(path string) (string, error) {
	return symlink.Resolve(path, func(at string, _ bool) (string, error) {
		// A mount point is no link, and a dead filesystem may not even say so.
		if m := s.Holding(at); m.MayHang() || m.Mountpoint == at {
			return "", nil
		}
		to, err := os.Readlink(s.host(at))
		noLink := errors.Is(err, syscall.EINVAL) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
		if err == nil || noLink {
			return to, nil
		}
		return "", fmt.Errorf("resolve %s: %w", path, err)
	})
}

var networkTypes = []string{
	"nfs", "nfs4", "cifs", "smb3", "ceph", "9p", "virtiofs", "afs", "lustre",
	"fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.rclone", "fuse.s3fs", "fuse.juicefs",
}

// MayHang reports whether looking at a file on m waits for a server or a program.
func (m Mount) MayHang() bool {
	return slices.Contains(networkTypes, m.FSType) || m.FSType == "autofs" ||
		m.FSType == "fuse" || text.HasPrefix(m.FSType, "fuse.")
}

// ReadOnly reports whether m takes no writes. After an error, ext4 in newer
// kernels still says "rw" and adds a word of its own.
func (m Mount) ReadOnly() bool {
	return slices.ContainsFunc(strings.Split(m.Options+","+m.VFSOptions, ","), func(option string) bool {
		return option == "ro" || option == "emergency_ro" || option == "shutdown"
	})
}

type Swap struct {
	Path   string
	Leaves []Leaf
}

// Swaps lists the active swap areas, with what holds each.
func (s *System) Swaps() ([]Swap, error) {
	table, err := os.ReadFile(s.host("/proc/swaps"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil // a kernel without swap
	}
	if err != nil {
		return nil, fmt.Errorf("list swap areas: %w", err)
	}
	var swaps []Swap
	for line := range strings.Lines(string(table)) {
		if strings.HasPrefix(line, "/") {
			path := Unescape(strings.Fields(line)[0])
			swaps = append(swaps, Swap{path, s.followFile(path, nil)})
		}
	}
	return swaps, nil
}

// Unescape undoes the octal escapes of the kernel's tables and of fstab.
func Unescape(field string) string { return unescaper.Replace(field) }

var unescaper = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\054`, ",", `\075`, "=", `\134`, `\`)
