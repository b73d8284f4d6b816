// Package election decides whether a machine initialises a cluster, and who gets a
// server slot. It is a pure state machine: the caller reports what it hears,
// and what time it is.
//
// A LAN cannot give consensus, so that is the last resort. Every candidate
// listens for a whole window; any member vetoes; and of those who hear each
// other only the first in one fixed order goes ahead.
package election

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
)

// Machine is what the decision needs to know about a machine.
type Machine struct {
	// ID is unique among machines, and stays the same across their restarts.
	ID   string      `json:"id"`
	Role config.Role `json:"role"`
	// MayInit is true if its image may initialise a cluster and its role may be a server.
	MayInit bool `json:"mayFound,omitempty"`
	// ClusterID is set on a member, even one that has lost its data disk, and by an image that pins one.
	ClusterID string `json:"clusterID,omitempty"`
	// Ready is true once a machine has passed the storage guard.
	Ready bool `json:"ready,omitempty"`
	// Settling is true before that, while nothing blocks it. It may yet find a member's data disk.
	Settling bool `json:"settling,omitempty"`
	Wired    bool `json:"wired,omitempty"`
	Static   bool `json:"static,omitempty"`
}

// Verdict is what a candidate is to do now.
type Verdict int

// The verdicts. All but Init mean: go on listening.
const (
	Listen Verdict = iota // the window is still open
	Vetoed                // a cluster exists
	Defer                 // another machine goes first
	TooFew                // fewer than a majority of the servers are there
	Init
)

// Decision is a verdict with the machine that caused it, or the count that fell short.
type Decision struct {
	Verdict    Verdict
	Because    Machine
	Have, Need int
}

const (
	// Window is how long a candidate listens before it may initialise a cluster.
	Window = 15 * time.Second
	// blockedWindow takes its place beside a machine that is blocked. That may only lack a member's slow data disk.
	blockedWindow = 2 * Window
	// handover is how long a candidate with rivals must have been ready. One that has just passed it over
	// may take a whole round, with its slowest greeting, to become a member.
	handover = 12 * time.Second
	// Memory is how long a silent candidate keeps its place. It covers a reboot,
	// since the candidate may have initialised a cluster just before. A member is never forgotten.
	Memory = 3 * time.Minute
	// present is how recently a machine must have been heard to count as there.
	present = 10 * time.Second
	// clusterMemory keeps one round of lost packets from hiding a second cluster.
	clusterMemory = 30 * time.Second
	// doubtTimeout bounds how long Doubt keeps the window open, since anyone on the LAN can cause it.
	doubtTimeout = 2 * time.Minute
	// slotTimeout bounds the wait for better candidates, which may be stuck.
	slotTimeout = 10 * time.Minute
)

type sighting struct {
	Machine
	at time.Time
}

// Election is one machine's view. The zero value has heard nothing.
type Election struct {
	// since is when the window has opened, and ready when the machine has become so.
	since, ready time.Time
	heard        map[string]sighting
	doubt        bool
	// offered is when a server with free slots was first heard.
	offered time.Time
	// clusters holds when a member of each was last heard.
	clusters map[string]time.Time
}

// Doubt tells the election that this round settles nothing, as when a machine has
// answered mDNS and then fallen silent. It may be a member behind a bad link.
func (e *Election) Doubt() { e.doubt = true }

// Deaf tells the election that the machine cannot hear just now, so the window must start again.
func (e *Election) Deaf() { e.since = time.Time{} }

// Listen tells the election that a round begins, which opens the window unless that is open. The machine need not
// be ready. It returns how much longer the machine must listen, as far as is known.
func (e *Election) Listen(self Machine, now time.Time) time.Duration {
	e.since = cmp.Or(e.since, now)
	left := Window - now.Sub(e.since)
	if slices.ContainsFunc(e.others(self), func(s sighting) bool { return s.MayInit }) {
		left = max(left, handover-now.Sub(e.ready))
	}
	return left
}

// Ready tells the election that the machine has just become so.
func (e *Election) Ready(now time.Time) { e.ready = now }

// Hear records a machine that has proved that it stems from the cluster key.
func (e *Election) Hear(m Machine, now time.Time) {
	if e.heard == nil {
		e.heard = map[string]sighting{}
	}
	e.heard[m.ID] = sighting{m, now}
}

// Clusters records those of which a round has heard members, and returns all that were heard lately, in order.
func (e *Election) Clusters(heard []string, now time.Time) []string {
	if e.clusters == nil {
		e.clusters = map[string]time.Time{}
	}
	for _, id := range heard {
		e.clusters[id] = now
	}
	maps.DeleteFunc(e.clusters, func(_ string, at time.Time) bool { return now.Sub(at).Abs() >= clusterMemory })
	return slices.Sorted(maps.Keys(e.clusters))
}

// Decide is called after each round of listening, by a machine that may initialise a cluster.
func (e *Election) Decide(self Machine, servers int, now time.Time) Decision {
	left := e.Listen(self, now)
	others := e.others(self)
	settling := slices.ContainsFunc(others, func(s sighting) bool {
		return now.Sub(s.at) < present && (s.Settling || !s.Ready && now.Sub(e.since) < blockedWindow)
	})
	doubt := (e.doubt || settling) && min(now.Sub(e.since), now.Sub(e.ready)) < doubtTimeout
	e.doubt = false
	if i := slices.IndexFunc(others, func(s sighting) bool { return s.ClusterID != "" }); i >= 0 {
		return Decision{Verdict: Vetoed, Because: others[i].Machine}
	}
	have := 1
	for _, s := range others {
		// An init machine was chosen by its owner, so it is waited for even while blocked.
		candidate := s.MayInit && (s.Ready || s.Role == config.RoleInit && self.Role != config.RoleInit)
		if candidate && now.Sub(s.at) < Memory && Compare(s.Machine, self) < 0 {
			return Decision{Verdict: Defer, Because: s.Machine}
		}
		if s.Ready && s.Role.MayServe() && now.Sub(s.at) < present {
			have++
		}
	}
	switch need := servers/2 + 1; {
	case left > 0:
		return Decision{Verdict: Listen}
	case have < need && self.Role != config.RoleInit:
		return Decision{Verdict: TooFew, Have: have, Need: need}
	case doubt:
		return Decision{Verdict: Listen}
	}
	return Decision{Verdict: Init}
}

// Yields reports whether self is to leave a cluster's free slots to machines that suit them better.
func (e *Election) Yields(self Machine, freeSlots int, now time.Time) bool {
	if e.offered.IsZero() {
		e.offered = now
	}
	outranked := freeSlots > 0 && e.Ahead(self, now) >= freeSlots
	return self.Role == config.RoleAuto && outranked && now.Sub(e.offered) < slotTimeout
}

// Ahead counts the machines that want a slot now and have a better claim than self.
func (e *Election) Ahead(self Machine, now time.Time) int {
	n := 0
	for _, s := range e.others(self) {
		if s.Outranks(self) && now.Sub(s.at) < present {
			n++
		}
	}
	return n
}

// Outranks reports whether m wants a slot, and has a better claim than other.
func (m Machine) Outranks(other Machine) bool {
	return m.ClusterID == "" && (m.Ready || m.Settling) && m.Role.MayServe() && Compare(m, other) < 0
}

// others returns everyone heard but self, best first.
func (e *Election) others(self Machine) []sighting {
	var all []sighting
	for _, s := range e.heard {
		if s.ID != self.ID {
			all = append(all, s)
		}
	}
	slices.SortFunc(all, func(a, b sighting) int { return Compare(a.Machine, b.Machine) })
	return all
}

// Compare puts chosen servers first, then wired ones, then those with a fixed address.
func Compare(a, b Machine) int {
	first := func(a, b bool) int {
		switch {
		case a == b:
			return 0
		case a:
			return -1
		}
		return 1
	}
	return cmp.Or(
		first(a.Role == config.RoleInit, b.Role == config.RoleInit),
		first(a.Role == config.RoleServer, b.Role == config.RoleServer),
		first(a.Wired, b.Wired),
		first(a.Static, b.Static),
		cmp.Compare(a.ID, b.ID))
}
