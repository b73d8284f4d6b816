//go:build linux

package storagetest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

type mount struct {
	id, parent                int
	point, number, root, tail string
	// files is where the mounted files go back to, for a mount that Run made.
	files string
}

// Mount adds a line to the mount table, and moves no file. root is the
// directory inside the filesystem, and tail is "type source options".
func (m *Machine) Mount(point, number, root, tail string) {
	m.serial++
	m.must(os.MkdirAll(m.Path(point), 0o755))
	m.mounts = append(m.mounts, mount{id: m.serial, parent: m.holding(point).id, point: point, number: number, root: root, tail: tail})
	m.writeTable()
}

// MountDevice adds a device's ext4 filesystem to the mount table.
func (m *Machine) MountDevice(point, device string) {
	m.Mount(point, m.Number(device), "/", "ext4 /dev/"+device+" rw")
}

// Bind adds a bind mount to the mount table.
func (m *Machine) Bind(source, point string) {
	from := m.holding(source)
	m.Mount(point, from.number, filepath.Join(from.root, strings.TrimPrefix(source, from.point)), from.tail)
}

// AddOption adds to the filesystem options of the topmost mount at point.
func (m *Machine) AddOption(point, option string) {
	m.mounts[slices.Index(m.mounts, m.holding(point))].tail += "," + option
	m.writeTable()
}

// Unmount takes away the topmost mount at point, and those made on it.
func (m *Machine) Unmount(point string) {
	top := m.holding(point)
	if top.point != point {
		m.t.Fatalf("unmount %s: not mounted", point)
	}
	m.detach(top)
	m.writeTable()
}

// MountPoints lists the mount table.
func (m *Machine) MountPoints() []string {
	var points []string
	for _, mt := range m.mounts {
		points = append(points, mt.point)
	}
	return points
}

// Reboot leaves only the root filesystem mounted.
func (m *Machine) Reboot() {
	for len(m.mounts) > 1 {
		m.detach(m.mounts[1])
	}
	m.writeTable()
}

func (m *Machine) detach(top mount) {
	for _, mt := range slices.Backward(slices.Clone(m.mounts)) {
		if mt.parent == top.id {
			m.detach(mt)
		}
	}
	if top.files != "" {
		m.must(os.Rename(m.Path(top.point), top.files))
		m.must(os.Mkdir(m.Path(top.point), 0o755))
	}
	m.mounts = slices.DeleteFunc(m.mounts, func(mt mount) bool { return mt.id == top.id })
}

// holding relies on a later mount always covering an earlier one.
func (m *Machine) holding(path string) mount {
	for _, mt := range slices.Backward(m.mounts) {
		if mt.point == "/" || strings.HasPrefix(path+"/", mt.point+"/") {
			return mt
		}
	}
	return mount{}
}

func (m *Machine) writeTable() {
	var table strings.Builder
	escape := strings.NewReplacer(" ", `\040`).Replace
	for _, mt := range m.mounts {
		fmt.Fprintf(&table, "%d %d %s %s %s rw,relatime shared:1 - %s\n", mt.id, mt.parent, mt.number, escape(mt.root), escape(mt.point), mt.tail)
	}
	m.Write("/proc/self/mountinfo", table.String())
}

// Run stands in for running a program.
func (m *Machine) Run(ctx context.Context, name string, args ...string) (out []byte, err error) {
	line := strings.ReplaceAll(name+" "+strings.Join(args, " "), m.Root, "")
	err = m.record(line, func() error {
		last := strings.TrimPrefix(args[len(args)-1], m.Root)
		switch name {
		case "blkid", "wipefs", "mkfs.ext4", "e2fsck", "debugfs":
			if !slices.ContainsFunc(args, func(arg string) bool { return strings.HasPrefix(arg, m.Root+"/dev/") }) {
				m.t.Fatalf("%s %q names no disk of the made-up machine", name, args)
			}
			out, err = m.tool(ctx, name, args...)
			if name == "wipefs" && err == nil {
				m.dropPartitions(filepath.Base(last))
			}
			return err
		case "cp":
			_, err = m.tool(ctx, name, args...)
			return err
		case "mount": // -t TYPE -o OPTIONS SOURCE POINT
			if args[1] == "none" {
				m.Bind(strings.TrimPrefix(args[4], m.Root), last)
				return nil
			}
			return m.mountFiles(args[1], strings.TrimPrefix(args[4], m.Root), last)
		case "umount":
			m.Unmount(last)
		case "chattr", "swapoff", "sync":
		default:
			return fmt.Errorf("run %s: %w", name, exec.ErrNotFound)
		}
		return nil
	})
	return out, err
}

// StartUnit stands in for systemd, which knows only the binds' units.
func (m *Machine) StartUnit(_ context.Context, unit string) error {
	return m.record("start "+unit, func() error {
		i := slices.IndexFunc(paths.Binds, func(b paths.Bind) bool { return b.Unit == unit })
		if i < 0 {
			return fmt.Errorf("unit %s not found", unit)
		}
		for _, needed := range []string{paths.DataMarker, paths.Binds[i].Source} {
			if _, err := os.Stat(m.Path(needed)); err != nil {
				return err
			}
		}
		m.Bind(paths.Binds[i].Source, paths.Binds[i].Target)
		return nil
	})
}

// StopUnit only records the job.
func (m *Machine) StopUnit(_ context.Context, unit string) error {
	return m.record("stop "+unit, func() error { return nil })
}

// Tool runs a real program, for a test to set a disk up or to judge it.
func (m *Machine) Tool(name string, args ...string) string {
	m.t.Helper()
	out, err := m.tool(m.t.Context(), name, args...)
	m.must(err)
	return strings.TrimSpace(string(out))
}

// UUID returns the UUID of the filesystem on a device, or "".
func (m *Machine) UUID(device string) string {
	out, _ := m.tool(m.t.Context(), "blkid", "-p", "-o", "value", "-s", "UUID", m.Path("/dev/"+device))
	return strings.TrimSpace(string(out))
}

func (m *Machine) record(command string, do func() error) error {
	m.Commands = append(m.Commands, command)
	if m.Around != nil {
		return m.Around(command, do)
	}
	return do()
}

func (m *Machine) tool(ctx context.Context, name string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, labtest.Tool(m.t, name), args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", name, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, err
}

func (m *Machine) dropPartitions(disk string) {
	for name, dir := range m.dirs {
		if filepath.Dir(dir) == m.dirs[disk] {
			m.removeDevice(name)
		}
	}
}

// mountFiles puts a filesystem's files, which are kept in a directory, in the place of the empty mount point.
func (m *Machine) mountFiles(fsType, source, point string) error {
	device, local := strings.CutPrefix(source, "/dev/")
	if !local {
		m.Mount(point, "0:60", "/", fsType+" "+source+" rw")
		return nil
	}
	uuid := m.UUID(device)
	if uuid == "" {
		return errors.New("mount: wrong fs type, bad option, bad superblock")
	}
	files := filepath.Join(m.store, uuid)
	if err := errors.Join(os.MkdirAll(files, 0o755), os.Remove(m.Path(point))); err != nil {
		return err
	}
	m.must(os.Rename(files, m.Path(point)))
	m.MountDevice(point, device)
	m.mounts[len(m.mounts)-1].files = files
	return nil
}
