//go:build linux

package sim

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/lab/sim/fakek3s"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/trust"
	"github.com/prole-image/prole-image/units"
)

// This file has the rules that hold at all times. They go by what the machines do, and by what the simulation knows
// to be true. Those that hold at the end are in settle.go.
//
//  1. No machine starts a cluster while it can hear a member of another, or before it has had a link for a whole
//     window. Two clusters report each other.
//  2. No stop of ours takes etcd below its quorum, unless it is forced, was decided for the only voter, or a fault
//     has come since the decision.
//  3. k3s never starts on an SD card or a missing disk, nor a server on an empty datastore without a decision.
//  4. A name has one key; there are at most as many servers as the config says; a server that serves has a recent
//     probe; an idle pass writes nothing to the boot disk.

// observations is what the invariants remember. World.mu guards it.
type observations struct {
	// faultAt is when a fault last began or ended.
	faultAt time.Time
	// forced counts the commands under way that may take the quorum.
	forced int
	// clusters are those that a machine has started, by ID.
	clusters map[string]*cluster
	// replaced are the datastores that the operator has given up for a backup.
	replaced map[*fakek3s.Cluster]bool
}

// cluster is what has happened under one cluster ID.
type cluster struct {
	// keys has the key of each name, and servers the names that have been made servers and not been removed.
	keys    map[string]string
	servers map[string]bool
	// approved has the names that may go to another key.
	approved map[string]bool
	// removed has the names whose removal has been asked for. It is true once that has succeeded.
	removed map[string]bool
	// datastore is the newest that a server has served it from.
	datastore *fakek3s.Cluster
	// restoreNumber is that of the last restore.
	restoreNumber int64
	// harmed is set once an operator or a fault has taken a server's datastore, or a wrong clock has dated its CA.
	harmed bool
}

// cluster is called with the World's lock held.
func (w *World) cluster(id string) *cluster {
	if w.seen.clusters[id] == nil {
		w.seen.clusters[id] = &cluster{
			keys: map[string]string{}, servers: map[string]bool{},
			approved: map[string]bool{}, removed: map[string]bool{},
		}
	}
	return w.seen.clusters[id]
}

// note runs change under the World's lock.
func (w *World) note(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

// fault records the beginning or the end of one.
func (w *World) fault(who, format string, args ...any) {
	w.log(who, format, args...)
	w.note(func() { w.seen.faultAt = time.Now() })
}

func (m *Machine) fault(format string, args ...any) {
	m.w.fault(m.label, format, args...)
	m.set(func() { m.faultAt = time.Now() })
}

func (w *World) allowQuorumLoss() (end func()) {
	w.note(func() { w.seen.forced++ })
	return func() { w.note(func() { w.seen.forced-- }) }
}

func (w *World) noteRemoval(id, name string) (ended func(error)) {
	w.note(func() {
		c := w.cluster(id)
		c.removed[name] = false
		delete(c.servers, name)
	})
	return func(err error) { w.note(func() { w.cluster(id).removed[name] = err == nil }) }
}

func (w *World) noteApproval(id, name string) {
	w.note(func() { w.cluster(id).approved[name] = true })
}

func (w *World) noteRestore(id string) {
	datastores := w.K3s.Clusters()
	w.note(func() {
		w.cluster(id).harmed = true
		for _, old := range datastores {
			w.seen.replaced[old] = true
		}
	})
}

func (m *Machine) noteDataLoss() {
	m.set(func() {
		if m.holder.IsServer() {
			m.w.cluster(m.holder.ClusterID).harmed = true
		}
	})
}

const (
	memberFile = paths.NodeDir + "/member.json"
	keyFile    = paths.NodeDir + "/node.key"
)

// membership is a part of memberFile, spelled again since its format may never change.
type membership struct {
	Chain, URL string
	Founding   bool
	Restored   struct{ Era int64 }
}

// membership is zero on a machine that has none.
func (m *Machine) membership() (member membership) {
	_ = json.Unmarshal(m.ReadFile(memberFile), &member)
	return member
}

// checkMembership is called whenever memberFile is written.
func (m *Machine) checkMembership() {
	member := m.membership()
	var known bool
	m.set(func() {
		// A server that is recovered keeps its certificate.
		known = member.Chain == "" ||
			member.Chain == m.chain && member.Restored.Era <= m.w.cluster(m.holder.ClusterID).restoreNumber
		m.chain = member.Chain
	})
	if known {
		return
	}
	cred, err := trust.ParseCredential(append(m.ReadFile(keyFile), member.Chain...))
	if err != nil {
		m.w.Failf("%s has stored a bad membership: %v", m, err)
		return
	}
	var broken error
	m.set(func() {
		if m.w.seen.clusters[cred.ClusterID] == nil {
			broken = m.mayStartCluster()
		}
		broken = cmp.Or(broken, m.w.cluster(cred.ClusterID).add(cred.Holder, member.Restored.Era, m.w.config.Servers))
		m.holder = cred.Holder
	})
	if broken != nil {
		m.w.Failf("%v", broken)
	}
}

// inTouchFor is how long two machines must have heard each other to know of each other.
const inTouchFor = 12 * time.Second

// mayStartCluster is invariant 1. It is called with the World's lock held.
func (m *Machine) mayStartCluster() error {
	if exists(m.path(bootRecord)) {
		return fmt.Errorf("invariant 1: %s starts a cluster, though its boot disk names another", m)
	}
	if m.link.down || time.Since(m.link.changedAt) < election.Window {
		return fmt.Errorf("invariant 1: %s starts a cluster, though it has not had a link for a whole window", m)
	}
	lan := m.w.lan
	steady := func(m *Machine) bool {
		return m.listener != nil && m.disks.data == Healthy && !m.link.down &&
			time.Since(m.faultAt) > inTouchFor && time.Since(m.boot.began) > inTouchFor
	}
	for _, other := range m.w.machines {
		inTouch := steady(other) && other.side == m.side && lan.loss == 0 && time.Since(lan.changedAt) > inTouchFor
		if other != m && inTouch && exists(other.path(memberFile)) {
			return fmt.Errorf("invariant 1: %s starts a cluster, though it can hear %s, a member of another", m, other)
		}
	}
	return nil
}

// add is the part of invariant 4 that is about a new member.
func (c *cluster) add(h trust.Holder, restoreNumber int64, servers int) error {
	switch {
	case restoreNumber > c.restoreNumber:
		c.restoreNumber = restoreNumber
		clear(c.servers)
	case h.IsServer() && restoreNumber < c.restoreNumber:
		return nil // it will hear of the restore, and leave
	}
	// A backup may not know a name.
	if old := c.keys[h.Name]; old != "" && old != h.KeyID && !c.approved[h.Name] && c.restoreNumber == 0 {
		return fmt.Errorf("invariant 4: the name %s has gone to a second key, which nobody has approved", h.Name)
	}
	c.keys[h.Name] = h.KeyID
	delete(c.servers, h.Name)
	if h.IsServer() {
		c.servers[h.Name] = true
	}
	if len(c.servers) > servers {
		return fmt.Errorf("invariant 4: %v are servers, of %d", slices.Sorted(maps.Keys(c.servers)), servers)
	}
	return nil
}

// decisionTime is the longest that a node takes from a look at etcd to acting on it.
const decisionTime = 30 * time.Second

// stopLock is the ConfigMap prole-stop-lock.
type stopLock struct {
	Server string
	Taken  time.Time
	For    time.Duration
}

// record reads one of our ConfigMaps, which is zero while there is none.
func record[T any](c *fakek3s.Cluster, name string) (value T) {
	_ = json.Unmarshal([]byte(c.ConfigMaps()[name]["v1"]), &value)
	return value
}

// noteLock is called after this machine has written the lock on stops.
func (m *Machine) noteLock() {
	c := m.K3s.Cluster()
	if c == nil {
		return
	}
	stop := record[stopLock](c, "prole-stop-lock")
	for _, server := range m.w.Machines() {
		if server.Name == stop.Server && server.K3s.Cluster() == c && !server.K3s.Needed() {
			voters := slices.DeleteFunc(c.Members(), func(m fakek3s.Member) bool { return m.Learner })
			server.set(func() {
				server.lockedAt, server.lockedUntil = time.Now(), time.Now().Add(stop.For)
				server.lockedAlone = len(voters) == 1
			})
		}
	}
}

// checkStop is invariant 2. It is called ahead of each stop of k3s that is ours. Nobody can foresee a fault, so one
// that has come between the decision and the stop excuses it. The only server may stop, also if k3s has promoted a
// second since the decision.
func (m *Machine) checkStop(why string) {
	if b := m.get().boot; b != nil && b.follows.Load() {
		m.fault("stops k3s, as its cluster shuts down")
		return
	}
	if !m.K3s.Needed() {
		return
	}
	datastore := m.K3s.Cluster()
	var excused bool
	m.set(func() {
		seen, decided := &m.w.seen, time.Now()
		if decided.Before(m.lockedUntil) {
			decided, excused = m.lockedAt, m.lockedAlone
		}
		excused = excused || seen.forced > 0 || seen.replaced[datastore] || decided.Sub(seen.faultAt) < decisionTime
	})
	if !excused {
		m.w.Failf("invariant 2: %s of %s takes etcd below its quorum", why, m)
	}
}

// checkStart is invariant 3. It is called once the guard has passed, with the disks as they were before that.
func (m *Machine) checkStart(role config.Role, disks diskState) {
	switch {
	case disks.data == OnSD && !m.w.Config().AllowSD:
		m.w.Failf("invariant 3: k3s starts on %s with its data on an SD card", m)
	case !disks.mounted || disks.stale:
		m.w.Failf("invariant 3: k3s starts on %s without its data disk", m)
	case role == config.RoleServer && !m.HasDatastore():
		member, served := m.membership(), false
		m.set(func() {
			if m.holder.IsServer() {
				c := m.w.cluster(m.holder.ClusterID)
				served = c.datastore != nil
				c.harmed = c.harmed || !served && m.clock.offset > time.Hour
			}
		})
		if member.URL == "" && (!member.Founding || served) {
			m.w.Failf("invariant 3: k3s starts on %s with an empty datastore, and no decision to", m)
		}
	}
}

// idleWatch counts the passes in a row that have written to the boot disk with nothing to log.
type idleWatch struct {
	writes int64
	at     time.Time
	passes int
}

// checkIdlePass is a part of invariant 4. It is called after each pass.
func (p *process) checkIdlePass() {
	var passes int
	p.m.set(func() {
		idle, writes := &p.idle, p.boot.bootDiskWrites.Load()
		idle.passes++
		if writes == idle.writes || !p.m.newsAt.Before(idle.at) {
			idle.passes = 0
		}
		idle.writes, idle.at, passes = writes, time.Now(), idle.passes
	})
	if passes > 2 {
		p.m.w.Failf("invariant 4: %s writes to its boot disk at each idle pass", p.m)
	}
}

// check looks at every machine and datastore, and ends the test if any invariant has been broken.
func (w *World) check() {
	for _, m := range w.Machines() {
		m.checkServing()
		m.checkPulledDisk()
	}
	for _, c := range w.K3s.Clusters() {
		if members, servers := len(c.Members()), w.Config().Servers; members > servers {
			w.Failf("invariant 4: etcd has %d members, of %d servers", members, servers)
		}
	}
	w.endIfFailed()
}

// noteProbe is called when this machine's API has said that it is ready.
func (m *Machine) noteProbe() {
	datastore := m.K3s.Cluster()
	m.set(func() {
		m.probedAt = time.Now()
		if !m.holder.IsServer() || datastore == nil {
			return
		}
		if c := m.w.cluster(m.holder.ClusterID); c.datastore == nil || c.datastore.ID < datastore.ID {
			c.datastore = datastore
		}
	})
}

// probeLasts is a minute, and the time that a node takes to act on a probe.
const probeLasts = time.Minute + 10*time.Second

// checkServing is a part of invariant 4.
func (m *Machine) checkServing() {
	if !m.get().holder.IsServer() {
		return
	}
	hello, err := m.Hello()
	if err != nil || !hello.Serving {
		return
	}
	if age := time.Since(m.get().probedAt); age > probeLasts {
		m.w.Failf("invariant 4: %s says that it serves, %v after its API last answered", m, age)
	}
}

// noticeWithin is how long k3s may run on without its disk. A step may have to time out first.
const noticeWithin = 5 * time.Minute

// checkPulledDisk is a part of invariant 3.
func (m *Machine) checkPulledDisk() {
	s := m.get()
	if s.boot == nil || !s.disks.stale || time.Since(s.faultAt) < noticeWithin {
		return
	}
	if s.boot.runs(units.K3sServer) || s.boot.runs(units.K3sAgent) {
		m.w.Failf("invariant 3: %s has not stopped k3s, %v after its data disk was pulled", m, noticeWithin)
	}
}
