//go:build linux

package sim

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/lab/sim/fakek3s"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// settleLimit is above the longest backoff of a node, and the longest lock.
const settleLimit = 3 * time.Hour

// Settle ends every fault that can end, and waits until invariant 5 holds: each node has joined or is blocked for
// a true reason, and no cordon or lock of ours is left.
//
// Before that is checked, the operator does what no node may do by itself: run a removal or a restore again that was
// cut short, approve a machine with a new disk, or force the restart of a hung server that the quorum needs. A cluster
// may stay down only if a history has taken most of its datastores or the only copy of a new token, or if its first
// server's clock was years ahead when k3s made the CA.
func (w *World) Settle() {
	w.endFaults()
	if err := w.poll(settleLimit, w.settled); err != nil {
		w.Must(fmt.Errorf("invariant 5: %v after the last fault, %w", settleLimit, err))
	}
}

func (w *World) endFaults() {
	w.Logf("the faults end")
	w.Partition()
	w.SetLoss(0)
	for _, m := range w.Machines() {
		m.CutAtWrite(0, 0)
		m.SetBootDiskReadOnly(false)
		if m.get().disks.data != OnSD {
			m.SetDisk(Healthy)
		}
		if !m.On() {
			m.PowerOn()
		}
	}
}

func (w *World) settled() error {
	statuses, serving := map[*Machine]protocol.Status{}, map[string]bool{}
	for _, m := range w.Machines() {
		s, err := m.Status()
		if err != nil {
			return err
		}
		statuses[m] = s
		if s.State == protocol.StateJoined && s.Role == config.RoleServer {
			serving[s.ClusterID] = true
		}
	}
	for _, m := range w.Machines() {
		var err error
		switch s := statuses[m]; {
		case s.State == protocol.StateJoined:
			err = m.checkJoined(s, len(serving) > 1)
		case s.State != protocol.StateBlocked || !m.isTrue(s):
			err = errors.New(describe(m, s))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func warns(s protocol.Status, code reason.Code) bool {
	return slices.ContainsFunc(s.Warnings, func(p protocol.Problem) bool { return p.Code == code })
}

// checkJoined compares a node's claim with its cluster.
func (m *Machine) checkJoined(s protocol.Status, twoClusters bool) error {
	c := m.K3s.Cluster()
	if c == nil || !c.HasQuorum() {
		return fmt.Errorf("%s says that it has joined, but has no cluster that works", m)
	}
	if err := m.checkUpdated(); err != nil {
		return err
	}
	var removed, removing bool
	m.set(func() { removed, removing = m.w.cluster(s.ClusterID).removed[m.Name] })
	node := c.Node(m.Name)
	switch {
	case node == nil:
		return fmt.Errorf("%s says that it has joined, but has no Node", m)
	// A removal that has failed says that it leaves the cordon.
	case node.Spec.Unschedulable && (removed || !removing):
		return fmt.Errorf("%s is still cordoned", m)
	case s.Trial != nil:
		return fmt.Errorf("%s still has revision %d on trial", m, s.Trial.Number)
	case s.Role != config.RoleServer:
		return nil
	case twoClusters && !warns(s, reason.TwoClusters):
		return fmt.Errorf("%s does not report the other cluster, as invariant 1 demands", m)
	}
	stop := record[stopLock](c, "prole-stop-lock")
	if stop.Server == m.Name && m.Now().Sub(stop.Taken).Abs() < stop.For {
		return fmt.Errorf("%s still has the lock on stops", m)
	}
	return nil
}

// isTrue reports whether something has happened that makes a node's reason true for good.
func (m *Machine) isTrue(s protocol.Status) bool {
	w, lost := m.w, map[*fakek3s.Cluster]bool{nil: true}
	for _, datastore := range w.K3s.Clusters() {
		lost[datastore] = datastore.Lost()
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	anyCluster := func(is func(*cluster) bool) bool {
		for id, c := range w.seen.clusters {
			if (s.ClusterID == "" || s.ClusterID == id) && is(c) {
				return true
			}
		}
		return false
	}
	removed := func(c *cluster) bool {
		_, asked := c.removed[m.Name]
		return asked
	}
	switch s.Reason.Code {
	case reason.DataOnSD:
		return m.disks.data == OnSD
	case reason.TwoClusters:
		return len(w.seen.clusters) > 1
	case reason.Removed, reason.K3sStopped:
		return anyCluster(removed)
	case reason.NeedsApproval:
		return w.config.Approve || anyCluster(func(c *cluster) bool { return len(c.removed) > 0 })
	case reason.NameTaken:
		// A key may have been given the name, and been lost before it was stored.
		twin := func(other *Machine) bool { return other != m && other.Name == m.Name }
		return m.disksReplaced > 0 || slices.ContainsFunc(w.machines, twin)
	case reason.NoSlot:
		full := func(c *cluster) bool { return len(c.servers) >= w.config.Servers }
		return m.Role == config.RoleServer && anyCluster(full)
	case reason.DatastoreLost:
		return !m.hasDatastore()
	// A server that has never registered does not know that it waits for a quorum.
	case reason.NoQuorum, reason.K3sUnhealthy, reason.K3sFailed, reason.K3sStarting,
		reason.NoServer, reason.ServerStarting, reason.OtherCluster:
		return anyCluster(func(c *cluster) bool { return c.harmed && lost[c.datastore] })
	}
	return false
}
