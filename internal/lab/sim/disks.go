//go:build linux

package sim

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Disk is the condition of a machine's data disk.
type Disk string

// The conditions.
const (
	Healthy Disk = ""
	Pulled  Disk = "pulled"
	// PulledCached is a pulled disk whose files the kernel can still read from its cache.
	PulledCached Disk = "pulled, and still cached"
	ReadOnly     Disk = "read-only"
	// OnSD has the data on an SD card, as on a machine that has no other disk.
	OnSD Disk = "an SD card"
)

type diskState struct {
	data         Disk
	bootReadOnly bool
	installFails bool
	// settlesIn is how far into a boot a new boot disk chooses its data disk.
	settlesIn time.Duration
	// mounted is set from the node's Mount to its Release. A mount is stale once its disk has been pulled.
	mounted, stale bool
	// shown is what the programs find at dataDirs.
	shown view
	// cutIn counts down the points of writes until a power cut, which lasts for cutFor.
	cutIn  int
	cutFor time.Duration
}

type view int

const (
	unmounted view = iota
	failing
	readable
)

// dataDirs are on the data disk. While they are not readable, each is kept under its index in the Machine's dir.
var dataDirs = []string{paths.DataDir, "/var/lib/rancher", "/etc/rancher"}

func onDataDisk(name string) int {
	return slices.IndexFunc(dataDirs, func(dir string) bool { return name == dir || strings.HasPrefix(name, dir+"/") })
}

func (m *Machine) keptDir(i int) string { return fmt.Sprint(m.dir, "/data", i) }

// bootDisk is called with the World's lock held.
func (m *Machine) bootDisk() string {
	if m.boot == nil {
		return m.dir + "/boot-disk"
	}
	return m.root
}

// Path returns where a file of the machine is for now, even while that is off or its disk is pulled.
func (m *Machine) Path(name string) (path string) {
	m.set(func() { path = m.path(name) })
	return path
}

func (m *Machine) path(name string) string {
	if i := onDataDisk(name); i >= 0 && m.disks.shown != readable {
		return m.keptDir(i) + name[len(dataDirs[i]):]
	}
	return m.bootDisk() + name
}

// ReadFile returns nil for a file that is not there.
func (m *Machine) ReadFile(name string) (data []byte) {
	m.set(func() { data, _ = os.ReadFile(m.path(name)) })
	return data
}

// showData brings the directories in line with the state. It is called with the World's lock held.
func (m *Machine) showData() {
	d, want := &m.disks, readable
	switch {
	case d.data == OnSD && m.boot != nil && !d.stale: // nothing but the guard keeps a node from using these
	case !d.mounted:
		want = unmounted
	case d.stale && d.data != PulledCached:
		want = failing
	}
	if want == d.shown {
		return
	}
	for i, dir := range dataDirs {
		path, kept := m.bootDisk()+dir, m.keptDir(i)
		switch {
		case d.shown == readable:
			m.must(errors.Join(placeholder(want, path, kept), exchange(path, kept)))
		case want == readable:
			m.must(errors.Join(exchange(path, kept), os.Remove(kept)))
		default:
			m.must(errors.Join(placeholder(want, path, kept+".new"), os.Rename(kept+".new", path)))
		}
	}
	d.shown = want
}

// placeholder makes a link at name that is to take the place of the directory at path.
// Under it every operation fails, also for root.
func placeholder(v view, path, name string) error {
	if v == failing {
		return os.Symlink(filepath.Base(path), name) // a loop
	}
	return os.Symlink("nothing", name) // like the empty, immutable directory under a mount
}

// exchange leaves no instant in which a program could make either anew.
func exchange(a, b string) error {
	return os.NewSyscallError("renameat2", unix.Renameat2(unix.AT_FDCWD, a, unix.AT_FDCWD, b, unix.RENAME_EXCHANGE))
}

// SetDisk changes the condition of the data disk.
func (m *Machine) SetDisk(d Disk) {
	if d != Healthy {
		m.fault("its data disk is %s", d)
	} else if m.get().disks.data != Healthy {
		m.fault("its data disk is healthy")
	}
	m.set(func() {
		m.disks.data = d
		m.disks.stale = m.disks.stale || m.disks.mounted && (d == Pulled || d == PulledCached)
		m.showData()
	})
	m.wake()
}

// SetDiskWait has a boot disk that names no cluster wait that long for its data disk, at each boot.
func (m *Machine) SetDiskWait(d time.Duration) { m.set(func() { m.disks.settlesIn = d }) }

// SetBootDiskReadOnly has the writes to the boot disk fail, as a worn SD card's do.
func (m *Machine) SetBootDiskReadOnly(readOnly bool) {
	if readOnly != m.get().disks.bootReadOnly {
		m.log("its boot disk is read-only: %t", readOnly)
	}
	m.set(func() { m.disks.bootReadOnly = readOnly })
}

// Reflash gives a machine that is off a new boot disk, of the config as it is now.
func (m *Machine) Reflash() {
	m.log("is flashed")
	m.set(func() {
		m.disks.bootReadOnly = false
		root := m.bootDisk()
		m.must(os.RemoveAll(root))
		m.must(flash(root, image{m.w.config, m.Role}, "serial-"+m.Name))
		for _, dir := range dataDirs {
			m.must(placeholder(unmounted, root+dir, root+dir))
		}
	})
}

// ReplaceDisk gives a machine that is off a blank data disk.
func (m *Machine) ReplaceDisk() {
	m.log("gets a blank data disk")
	m.noteDataLoss()
	m.set(func() { m.chain, m.holder, m.disksReplaced = "", trust.Holder{}, m.disksReplaced+1 })
	m.blankDisk()
}

func (m *Machine) blankDisk() {
	for i := range dataDirs {
		m.must(errors.Join(os.RemoveAll(m.keptDir(i)), os.Mkdir(m.keptDir(i), 0o755)))
	}
}

const datastoreDir = "/var/lib/rancher/k3s/server/db"

// DeleteDatastore deletes k3s's datastore, and nothing else, from a machine that is off.
func (m *Machine) DeleteDatastore() {
	m.log("loses its datastore")
	m.noteDataLoss()
	m.must(os.RemoveAll(m.Path(datastoreDir)))
}

// HasDatastore reports whether the data disk has one.
func (m *Machine) HasDatastore() (has bool) {
	m.set(func() { has = m.hasDatastore() })
	return has
}

func (m *Machine) hasDatastore() bool {
	return exists(m.path(datastoreDir+"/state.db")) || exists(m.path(datastoreDir+"/etcd/member/wal"))
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (m *Machine) dataDiskErr() error {
	m.w.mu.Lock()
	defer m.w.mu.Unlock()
	switch d := &m.disks; {
	case d.stale || d.shown != readable:
		return syscall.EIO
	case d.data == ReadOnly:
		return syscall.EROFS
	}
	return nil
}

// CutAtWrite stages a power cut at the nth point of a write from now, and the next boot after down. A write of the
// node has two points, before and after its rename; a step of k3s has one. Zero calls it off.
func (m *Machine) CutAtWrite(n int, down time.Duration) {
	m.set(func() { m.disks.cutIn, m.disks.cutFor = n, down })
}

var errPowerCut = errors.New("the power is cut")

func (m *Machine) mayCut(at string) error {
	var cut bool
	m.set(func() {
		cut = m.disks.cutIn == 1
		m.disks.cutIn = max(0, m.disks.cutIn-1)
	})
	if !cut {
		return nil
	}
	m.w.tookEffect("the power is cut at a write")
	m.fault("loses its power at %s", at)
	m.powerOff(true)
	m.powerOnAfter(m.get().disks.cutFor)
	return errPowerCut
}

// roots holds every Machine of every World by its root, since atomicfile has one hook for all.
var roots sync.Map

func init() {
	atomicfile.Interrupt = func(path string) error {
		for dir := filepath.Dir(path); len(dir) > 1; dir = filepath.Dir(dir) {
			if m, ok := roots.Load(dir); ok {
				return m.(*Machine).atWrite(path[len(dir):])
			}
		}
		return nil
	}
}

// atWrite is called before and after each rename by which the node writes a file.
func (m *Machine) atWrite(name string) error {
	s, onData := m.get(), onDataDisk(name) >= 0
	switch {
	case s.boot == nil:
		return errPowerCut
	case strings.HasPrefix(name, "/run/"):
		return nil
	case onData && m.dataDiskErr() != nil:
		return m.dataDiskErr()
	case !onData && s.disks.bootReadOnly:
		m.w.tookEffect("a write to a read-only boot disk fails")
		return syscall.EROFS
	case !onData:
		s.boot.bootDiskWrites.Add(1)
	case name == memberFile:
		m.checkMembership()
	}
	return m.mayCut(name)
}
