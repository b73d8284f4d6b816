//go:build linux

package storagetest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/node/program"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/units"
)

type mount struct {
	id, parent                int
	point, number, root, tail string
	// files is where the mounted files go back to, for a mount that Run made.
	files string
}

// mountTable is the kernel's, for the machine at root.
type mountTable struct {
	t      testing.TB
	root   string
	mounts []mount
}

func (m *mountTable) detach(top mount) {
	for _, mt := range slices.Backward(slices.Clone(m.mounts)) {
		if mt.parent == top.id {
			m.detach(mt)
		}
	}
	if point := filepath.Join(m.root, top.point); top.files != "" {
		must(m.t, errors.Join(os.Rename(point, top.files), os.Mkdir(point, 0o755)))
	}
	m.mounts = slices.DeleteFunc(m.mounts, func(mt mount) bool { return mt.id == top.id })
}

// holding relies on a later mount always covering an earlier one.
func (m *mountTable) holding(path string) mount {
	for _, mt := range slices.Backward(m.mounts) {
		if mt.point == "/" || strings.HasPrefix(path+"/", mt.point+"/") {
			return mt
		}
	}
	return mount{}
}

func (m *mountTable) write() {
	var text []byte
	escape := strings.NewReplacer(" ", `\040`).Replace
	for _, mt := range m.mounts {
		text = fmt.Appendf(text, "%d %d %s %s %s rw,relatime shared:1 - %s\n",
			mt.id, mt.parent, mt.number, escape(mt.root), escape(mt.point), mt.tail)
	}
	dir := filepath.Join(m.root, "/proc/self")
	must(m.t, errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(dir+"/mountinfo", text, 0o644)))
}

// Mount adds a line to the mount table, and moves no file. root is the
// directory inside the filesystem, and tail is "type source options".
func (m *Machine) Mount(point, number, root, tail string) {
	m.serial++
	must(m.t, os.MkdirAll(m.Path(point), 0o755))
	added := mount{m.serial, m.table.holding(point).id, point, number, root, tail, ""}
	m.table.mounts = append(m.table.mounts, added)
	m.table.write()
}

func (m *Machine) MountDevice(point, device string) {
	m.Mount(point, m.Number(device), "/", "ext4 /dev/"+device+" rw")
}

func (m *Machine) Bind(source, point string) {
	from := m.table.holding(source)
	m.Mount(point, from.number, filepath.Join(from.root, strings.TrimPrefix(source, from.point)), from.tail)
}

// AddOption adds to the filesystem options of the topmost mount at point.
func (m *Machine) AddOption(point, option string) {
	m.table.mounts[slices.Index(m.table.mounts, m.table.holding(point))].tail += "," + option
	m.table.write()
}

func (m *Machine) remount(point, access string) {
	tail := &m.table.mounts[slices.Index(m.table.mounts, m.table.holding(point))].tail
	*tail = strings.NewReplacer(" rw", " "+access, " ro", " "+access).Replace(*tail)
	m.table.write()
}

// Unmount takes away the topmost mount at point, and those made on it.
func (m *Machine) Unmount(point string) {
	top := m.table.holding(point)
	if top.point != point {
		m.t.Fatalf("unmount %s: not mounted", point)
	}
	m.table.detach(top)
	m.table.write()
}

func (m *Machine) MountPoints() []string {
	var points []string
	for _, mt := range m.table.mounts {
		points = append(points, mt.point)
	}
	return points
}

// Reboot leaves only the root filesystem mounted.
func (m *Machine) Reboot() {
	for len(m.table.mounts) > 1 {
		m.table.detach(m.table.mounts[1])
	}
	m.table.write()
}

// Run stands in for running a program.
func (m *Machine) Run(ctx context.Context, name string, args ...string) (out []byte, err error) {
	if name == "systemd-run" {
		env := map[string]string{}
		for _, arg := range args {
			key, value, _ := strings.Cut(arg, "=")
			env[key] = value
		}
		name, args = "mount", []string{"-t", env["TYPE"], "-o", env["OPTIONS"], env["WHAT"], env["WHERE"]}
	}
	line := strings.ReplaceAll(name+" "+strings.Join(args, " "), m.Root, "")
	err = m.record(line, func() error {
		last := strings.TrimPrefix(args[len(args)-1], m.Root)
		switch name {
		case "blkid", "wipefs", "mkfs.ext4", "e2fsck", "e2label", "debugfs":
			isDisk := func(arg string) bool { return strings.HasPrefix(arg, m.Root+"/dev/") }
			if !slices.ContainsFunc(args, isDisk) {
				m.t.Fatalf("%s %q names no disk of the made-up machine", name, args)
			}
			out, err = program.Run(ctx, labtest.Tool(m.t, name), args...)
			for part, dir := range m.dirs {
				if name == "wipefs" && err == nil && filepath.Dir(dir) == m.dirs[filepath.Base(last)] {
					m.removeDevice(part)
				}
			}
			return err
		case "cp":
			_, err = program.Run(ctx, labtest.Tool(m.t, name), args...)
			return err
		case "mount": // -t TYPE -o OPTIONS SOURCE POINT
			if access, ok := strings.CutPrefix(args[1], "remount,"); ok {
				m.remount(last, access)
				return nil
			}
			if args[1] == "none" {
				m.Bind(strings.TrimPrefix(args[4], m.Root), last)
				return nil
			}
			return m.mountFiles(args[1], strings.TrimPrefix(args[4], m.Root), last)
		case "umount":
			m.Unmount(last)
		case "chattr", "journalctl", "swapoff", "sync":
		default:
			return fmt.Errorf("run %s: %w", name, exec.ErrNotFound)
		}
		return nil
	})
	return out, err
}

// StartUnit stands in for systemd, which knows only the binds' units and the journal's.
func (m *Machine) StartUnit(_ context.Context, unit string) error {
	return m.record("start "+unit, func() error {
		if unit == units.Journal {
			return nil
		}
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

func (m *Machine) StopUnit(_ context.Context, unit string) error {
	return m.record("stop "+unit, func() error { return nil })
}

// Tool runs a real program, for a test to set a disk up or to check it.
func (m *Machine) Tool(name string, args ...string) string {
	m.t.Helper()
	out, err := program.Run(m.t.Context(), labtest.Tool(m.t, name), args...)
	must(m.t, err)
	return strings.TrimSpace(string(out))
}

// UUID returns the UUID of the filesystem on a device, or "".
func (m *Machine) UUID(device string) string {
	out, _ := program.Run(m.t.Context(), labtest.Tool(m.t, "blkid"),
		"-p", "-o", "value", "-s", "UUID", m.Path("/dev/"+device))
	return strings.TrimSpace(string(out))
}

func (m *Machine) record(command string, do func() error) error {
	m.Commands = append(m.Commands, command)
	if m.Around != nil {
		return m.Around(command, do)
	}
	return do()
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
	must(m.t, os.Rename(files, m.Path(point)))
	m.MountDevice(point, device)
	m.table.mounts[len(m.table.mounts)-1].files = files
	return nil
}
