// Package fakek3s is k3s, etcd and the Kubernetes API in memory, for any number of machines and clusters under
// testing/synctest. It is test equipment, written from k3s's source and documentation. It is as strict as k3s
// where a node's mistake would cost data or a quorum, and has only the calls that a node makes.
//
// All that a machine keeps is in files at k3s's own paths, so a test can wipe, hide or copy them. The files of a
// datastore name its content, which stays in memory. Once k3s has started, nothing runs by itself: each question
// first lets the controllers catch up with the time.
package fakek3s

import (
	"net/http"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
)

// World is every k3s that could ever meet. The zero value is ready.
//
// One mutex guards a world. The functions in it and in its machines are called with that held, except for
// Machine.Before, so they may neither block nor call this package.
type World struct {
	// Log, if set, hears what each k3s does.
	Log func(m *Machine, text string)
	// Lose, if set, picks the requests that are carried out but whose answer does not arrive.
	Lose func(m *Machine, r *http.Request) bool

	mu          sync.Mutex
	processes   []*process
	clusters    []*Cluster
	authorities map[string]*authority // by certificate
	// images are the datastores at rest: SQLite files and snapshots.
	images []*image
	serial int
	// advanced is when the controllers last ran. It is zeroed by a change that they must see.
	advanced time.Time
}

// Machine is a place where k3s can run. It is also that machine's http.RoundTripper.
type Machine struct {
	World      *World
	Name, Root string
	// Reach returns the machine that answers this one at an address, or nil. For its own addresses that is itself.
	Reach func(netip.Addr) *Machine
	// Now, if set, is its time of day.
	Now func() time.Time
	// DiskErr, if set, fails while the data directory takes no writes.
	DiskErr func() error
	// Check, if set, can have k3s exit for a setting.
	Check func(config.K3sKeys) error
	// Before, if set, is called ahead of each step of a start that writes files, and so can cut the power there.
	Before func(step string)

	process *process
	// authority is that of the etcd client certificate on its disk.
	authority *authority
	written   map[string]time.Time
}

// Part is a set of the parts of a k3s.
type Part int

// The parts that can hang. Etcd is also a lone server's SQLite.
const (
	API Part = 1 << iota
	Etcd
	Kubelet
	All = API | Etcd | Kubelet
)

// lock lets the controllers catch up, and returns the unlock.
func (w *World) lock() func() {
	w.mu.Lock()
	w.advance()
	return w.mu.Unlock
}

func (w *World) advance() {
	if !w.advanced.IsZero() && time.Since(w.advanced) < time.Second {
		return
	}
	for _, p := range w.processes {
		if p.alive() && p.server && p.cluster != nil {
			p.checkDisk()
		}
	}
	for _, c := range w.clusters {
		c.advance()
	}
	w.advanced = time.Now()
}

func (w *World) changed() { w.advanced = time.Time{} }

func (w *World) next() int {
	w.serial++
	return w.serial
}

// Clusters lists every datastore that has been finished or restored, oldest first.
func (w *World) Clusters() []*Cluster {
	defer w.lock()()
	return slices.Clone(w.clusters)
}

func (m *Machine) now() time.Time {
	if m.Now == nil {
		return time.Now()
	}
	return m.Now()
}

// running returns nil for no machine, or one without a k3s.
func (m *Machine) running() *process {
	if m == nil || !m.process.alive() {
		return nil
	}
	return m.process
}

func (m *Machine) reach(to netip.Addr) *Machine {
	if to.IsLoopback() {
		return m
	}
	return m.Reach(to)
}

// Ready reports whether its k3s has told systemd that it has started.
func (m *Machine) Ready() bool {
	defer m.World.lock()()
	return m.running() != nil && m.process.ready
}

// Cluster returns the one that its running k3s is in, or nil.
func (m *Machine) Cluster() *Cluster {
	defer m.World.lock()()
	if m.running() == nil {
		return nil
	}
	return m.process.cluster
}

// Hang has exactly these parts of the running k3s stop answering, until that process ends.
func (m *Machine) Hang(parts Part) {
	defer m.World.lock()()
	if p := m.running(); p != nil {
		p.hung = parts
		m.World.changed()
		m.World.advance()
	}
}

// Hung reports whether any part of it does.
func (m *Machine) Hung() bool {
	defer m.World.lock()()
	return m.running() != nil && m.process.hung != 0
}

// Needed reports whether an etcd of several voters has a quorum, and would have none without this machine's k3s.
func (m *Machine) Needed() bool {
	defer m.World.lock()()
	p := m.running()
	if p == nil || p.member == nil || len(p.cluster.voters()) < 2 {
		return false
	}
	return p.cluster.etcdLeader(nil) != nil && p.cluster.etcdLeader(p.member) == nil
}

// unsyncedFor is how long the kernel may keep a write to itself.
const unsyncedFor = 30 * time.Second

// Tear empties the files that k3s has just written, as a power cut may, and returns their paths.
func (m *Machine) Tear() (torn []string) {
	defer m.World.lock()()
	for path, at := range m.written {
		if time.Since(at) < unsyncedFor && os.Truncate(path, 0) == nil {
			torn = append(torn, path)
		}
	}
	slices.Sort(torn)
	return torn
}
