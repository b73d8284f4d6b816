//go:build linux

package sim

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/lab/sim/fakek3s"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
	"github.com/prole-image/prole-image/units"
)

// Machine is one board, with its boot disk and its data disk.
type Machine struct {
	// Name is the node's. A twin has that of another machine.
	Name string
	Role config.Role
	Addr netip.Addr
	K3s  *fakek3s.Machine

	w *World
	// label tells a twin from the other in the trace. dir holds root, and what is out of its programs' reach.
	label, dir, root string
	state
}

// state is all that changes of a Machine. World.mu guards it.
type state struct {
	// boot is nil while the power is off. It goes on again by itself only if returns is set.
	boot    *boot
	boots   int
	offAt   time.Time
	returns bool
	// tryboot has the firmware read tryboot.txt at the next boot.
	tryboot bool

	disks  diskState
	clock  clockState
	side   int
	link   linkState
	advert discovery.Advert
	// listener is nil while nothing answers on the protocol's port.
	listener *listener
	// stuckUntil is when a call into the storage that hangs will return.
	stuckUntil time.Time
	// newsAt is when the node last logged something, and probedAt when its API last said that it is ready.
	newsAt, probedAt time.Time

	// These are for the invariants. holder is that of chain, from the last membership that the node has stored.
	faultAt       time.Time
	chain         string
	holder        trust.Holder
	disksReplaced int
	// lockedAt is when it was last rightly given the lock on stops.
	lockedAt, lockedUntil time.Time
	// lockedAlone is set if it was the only voter then.
	lockedAlone bool
}

func (m *Machine) String() string { return m.label }

func (m *Machine) get() state {
	m.w.mu.Lock()
	defer m.w.mu.Unlock()
	return m.state
}

// set runs change under the World's lock.
func (m *Machine) set(change func()) {
	m.w.mu.Lock()
	defer m.w.mu.Unlock()
	change()
}

func (m *Machine) log(format string, args ...any) { m.w.log(m.label, format, args...) }

// must is for the simulation's own file operations.
func (m *Machine) must(err error) {
	if err != nil {
		panic(fmt.Sprintf("simulate %s: %v", m, err))
	}
}

// Machines returns them in the order in which they were added.
func (w *World) Machines() []*Machine {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.machines)
}

// Add returns a machine with a freshly flashed boot disk, a blank data disk and an RTC. Its power is off.
func (w *World) Add(role config.Role) *Machine {
	name := names[len(w.Machines())]
	return w.add(name, name, role)
}

// AddTwin is Add for a machine that the config gives the name of another.
func (w *World) AddTwin(of *Machine, role config.Role) *Machine {
	return w.add(of.Name, fmt.Sprint(of.Name, len(w.Machines())), role)
}

func (w *World) add(name, label string, role config.Role) *Machine {
	dir := filepath.Join(w.dir, label)
	m := &Machine{Name: name, Role: role, w: w, label: label, dir: dir, root: dir + "/root"}
	m.K3s = &fakek3s.Machine{
		World: w.K3s, Name: label, Root: m.root, Reach: m.reachK3s, Now: m.Now, DiskErr: m.dataDiskErr,
		Check:  checkSettings,
		Before: func(step string) { _ = m.mayCut("k3s's step " + step) }, // k3s is dead at once
	}
	m.clock.source = RTC
	m.must(os.MkdirAll(dir, 0o755))
	m.must(placeholder(failing, m.root, m.root))
	m.Reflash()
	m.blankDisk()
	roots.Store(m.root, m)
	m.set(func() {
		m.Addr = netip.AddrFrom4([4]byte{192, 0, 2, byte(10 + len(w.machines))})
		w.machines = append(w.machines, m)
	})
	m.log("has the role %s, and is at %s", role, m.Addr)
	return m
}

// Start adds a machine of each role, and powers them on.
func (w *World) Start(roles ...config.Role) []*Machine {
	var all []*Machine
	for _, role := range roles {
		m := w.Add(role)
		m.PowerOn()
		all = append(all, m)
	}
	return all
}

// firmwareTime is the least time between two boots. By then every goroutine of the last has ended.
const firmwareTime = 15 * time.Second

// On reports whether the machine is up.
func (m *Machine) On() bool { return m.get().boot != nil }

// PowerOn boots a machine that is off, once its firmware is through. It does not wait.
func (m *Machine) PowerOn() { m.powerOnAfter(0) }

func (m *Machine) powerOnAfter(d time.Duration) {
	var boots int
	m.set(func() {
		m.returns, boots = true, m.boots
		d = max(d, time.Until(m.offAt.Add(firmwareTime)))
	})
	if d == 0 {
		m.startBoot(boots)
		return
	}
	time.AfterFunc(d, func() { m.startBoot(boots) })
}

// startBoot does nothing if another boot has come first.
func (m *Machine) startBoot(after int) {
	var b *boot
	m.set(func() {
		if m.boot != nil || m.boots != after || !m.returns || m.w.ctx.Err() != nil ||
			time.Since(m.offAt) < firmwareTime {
			return
		}
		m.boots++
		b = newBoot(m)
		m.boot, m.newsAt = b, time.Now()
		m.clock.boot()
		m.must(exchange(m.root, m.dir+"/boot-disk"))
		m.must(m.startKernel())
		m.showData()
	})
	if b != nil {
		m.log("boots")
		b.startUnits()
	}
}

func (m *Machine) startKernel() error {
	file := "/cmdline.txt"
	if m.tryboot {
		file = "/prole-try.txt"
	}
	m.tryboot = false
	cmdline, _ := os.ReadFile(m.root + bootDir + file) // a trial that was undone has none
	id := fmt.Appendf(nil, "boot-%s-%d", m, m.boots)
	return errors.Join(os.RemoveAll(m.root+"/run"), os.Mkdir(m.root+"/run", 0o755),
		m.loadKernel(),
		put(m.root, plan.Write("/proc/cmdline", cmdline, "")),
		put(m.root, plan.Write("/proc/sys/kernel/random/boot_id", id, "")))
}

// PowerCut ends all that runs on the machine at once. It stays off until PowerOn.
func (m *Machine) PowerCut() {
	m.fault("loses its power")
	m.powerOff(true)
}

// powerOff puts the root out of reach before it ends the programs, so that none of them writes on its way out.
func (m *Machine) powerOff(tear bool) {
	b := m.get().boot
	if b != nil {
		b.killK3s()
	}
	if b != nil && tear && m.dataDiskErr() == nil {
		if torn := m.K3s.Tear(); len(torn) > 0 {
			m.w.tookEffect("a power cut tears k3s's files")
		}
	}
	m.set(func() {
		m.returns = false
		if m.boot == nil {
			return
		}
		m.must(exchange(m.root, m.dir+"/boot-disk"))
		m.boot.cancel()
		m.boot, m.offAt, m.listener, m.advert = nil, time.Now(), nil, discovery.Advert{}
		m.stuckUntil, m.disks.mounted, m.disks.stale = time.Time{}, false, false
		m.showData()
	})
}

// Reboot is `reboot` typed on the machine, which takes no lock. It does not wait.
func (m *Machine) Reboot() {
	if b := m.get().boot; b != nil {
		m.fault("is rebooted by hand")
		b.reboot(false)
	}
}

// HangK3s has parts of k3s stop answering, until it is restarted. Zero thaws it.
func (m *Machine) HangK3s(parts fakek3s.Part) {
	if parts != 0 {
		m.fault("k3s hangs (%v)", parts)
	}
	m.K3s.Hang(parts)
}

// CrashK3s ends k3s, which systemd then starts again.
func (m *Machine) CrashK3s() {
	if b := m.get().boot; b != nil {
		m.fault("k3s crashes")
		b.crashK3s()
	}
}

// StartK3s is `systemctl start k3s` typed on the machine.
func (m *Machine) StartK3s() {
	m.log("k3s is started by hand")
	m.get().boot.restart(units.K3sServer)
}

// RestartProgram is `systemctl restart` of the node's program.
func (m *Machine) RestartProgram() {
	m.log("the node's program is restarted by hand")
	m.get().boot.restart(units.Firstboot)
}

// Status is the node's answer to an operator who is in reach whatever the LAN does.
func (m *Machine) Status() (protocol.Status, error) {
	return ask[protocol.Status](m, "/v1/status")
}

// Hello is Status for the greeting.
func (m *Machine) Hello() (protocol.Hello, error) { return ask[protocol.Hello](m, "/v1/hello") }

// Joined fails unless the node says that it has.
func (m *Machine) Joined() error {
	s, err := m.Status()
	if err == nil && s.State != protocol.StateJoined {
		return errors.New(describe(m, s))
	}
	return err
}

func describe(m *Machine, s protocol.Status) string {
	if s.Reason == nil {
		return fmt.Sprintf("%s is %s", m, s.State)
	}
	return fmt.Sprintf("%s is %s at %s (%s): %s", m, s.State, s.Step, s.Reason.Code, s.Reason.Message)
}

// awaitLimit is above the longest timeout of a node.
const awaitLimit = time.Hour

// AwaitJoined waits until all of them have joined.
func (w *World) AwaitJoined(machines ...*Machine) {
	for _, m := range machines {
		w.Await(m.label+" has joined", awaitLimit, m.Joined)
	}
}

// AwaitBlocked waits until a machine is blocked for this reason.
func (w *World) AwaitBlocked(m *Machine, code reason.Code) {
	w.Await(fmt.Sprintf("%s is blocked by %s", m, code), awaitLimit, func() error {
		s, err := m.Status()
		if err == nil && (s.State != protocol.StateBlocked || s.Reason.Code != code) {
			return errors.New(describe(m, s))
		}
		return err
	})
}
