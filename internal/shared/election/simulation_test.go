package election

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
)

// The simulation runs in whole seconds. It plays the network, the power and
// k3s; every decision is made by Election and Slots.
const (
	seeds = 1000
	// Machines crash, and a partition lasts, until stormEnds at the most.
	stormEnds = 600
	simEnds   = 3600
)

type simCluster struct {
	id    string
	slots Slots
}

type simMachine struct {
	Machine
	election Election
	side     int
	// firstRelease listens only once it is ready, and knows nothing of Settling.
	firstRelease bool
	// It has power from upAt, storage from readyAt, and as a server votes from votesAt.
	upAt, readyAt, votesAt int
	// What a crash does not take.
	cluster *simCluster
	voted   bool

	// The round under way, whose news is as old as the round is long.
	roundEnds int
	heard     []greeting
	doubt     bool
	seesRival bool
}

type greeting struct {
	Machine
	from      *simMachine
	serving   bool
	freeSlots int
}

type world struct {
	*rand.Rand
	servers  int
	machines []*simMachine
	clusters []*simCluster
	// loss is the share of packets that is lost.
	loss     float64
	healsAt  int
	blackout bool
	second   int
}

// newWorld makes a connected LAN, or with partition one that is cut in two for a
// while. A time when every member is off is a partition too, so only there can it happen.
func newWorld(seed uint64, partition bool) *world {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 0)), blackout: partition}
	w.servers, w.loss = 1+2*w.IntN(3), 0.1*float64(w.IntN(4))
	if partition {
		w.healsAt = 30 + w.IntN(stormEnds-30)
	}
	for i := range w.servers + w.IntN(5) {
		m := &simMachine{Machine: auto(fmt.Sprint(i)), side: w.IntN(2), firstRelease: w.IntN(3) == 0}
		m.Wired, m.Static = w.IntN(2) == 0, w.IntN(4) == 0
		w.boot(m, w.IntN(1+w.IntN(240)))
		w.machines = append(w.machines, m)
	}
	return w
}

func (w *world) boot(m *simMachine, at int) {
	m.upAt, m.readyAt = at, at+w.IntN(20)
	m.votesAt, m.roundEnds = m.readyAt+20+w.IntN(100), 0
	m.election, m.seesRival = Election{}, false
	m.election.Ready(epoch.Add(time.Duration(m.readyAt) * time.Second))
}

func (w *world) now() time.Time { return epoch.Add(time.Duration(w.second) * time.Second) }

func (w *world) up(m *simMachine) bool { return w.second >= m.upAt }

func (w *world) reaches(a, b *simMachine) bool {
	return w.up(a) && w.up(b) && (a.side == b.side || w.second >= w.healsAt)
}

// voters are those of m's cluster that it can reach, and whether they are a quorum.
func (w *world) voters(m *simMachine) (names []string, quorum bool) {
	members := 0
	for _, other := range w.machines {
		if other.cluster == m.cluster && other.voted {
			if members++; w.reaches(m, other) && w.second >= other.votesAt {
				names = append(names, other.ID)
			}
		}
	}
	return names, len(names) > members/2
}

func (w *world) serving(m *simMachine) bool {
	if !m.voted || w.second < m.votesAt {
		return false
	}
	_, quorum := w.voters(m)
	return quorum
}

// crash skips the last member that is up, unless blackouts are allowed.
func (w *world) crash(m *simMachine) {
	otherUp := func(o *simMachine) bool { return o != m && o.cluster != nil && w.up(o) }
	if w.blackout || m.cluster == nil || slices.ContainsFunc(w.machines, otherUp) {
		w.boot(m, w.second+20+w.IntN(100))
	}
}

// passes reports whether an exchange of some packets, each sent up to tries times, gets through.
func (w *world) passes(packets, tries int) bool {
	for range packets {
		lost := 0
		for lost < tries && w.Float64() < w.loss {
			lost++
		}
		if lost == tries {
			return false
		}
	}
	return true
}

// listen begins a round: five queries in each version of IP, and a handshake with each that answers.
func (w *world) listen(m *simMachine) {
	if !m.firstRelease {
		m.election.Listen(m.Machine, w.now())
	}
	m.heard, m.doubt, m.roundEnds = nil, false, w.second+5+w.IntN(2)
	for _, other := range w.machines {
		answered := false
		for range 10 {
			answered = answered || other != m && w.reaches(m, other) && w.passes(2, 1)
		}
		switch {
		case !answered:
		case !w.passes(8, 3):
			m.doubt, m.roundEnds = true, w.second+13
		default:
			g := greeting{Machine: other.Machine, from: other, serving: w.serving(other)}
			g.Ready = w.second >= other.readyAt
			g.Settling = !g.Ready && !other.firstRelease
			if g.serving {
				g.freeSlots = w.servers - len(other.cluster.slots)
			}
			m.heard = append(m.heard, g)
		}
	}
}

func (w *world) conclude(m *simMachine) {
	if m.cluster != nil {
		rival := func(g greeting) bool { return g.Role == config.RoleServer && g.ClusterID != m.ClusterID }
		m.seesRival = slices.ContainsFunc(m.heard, rival)
		return
	}
	for _, g := range m.heard {
		g.Settling = g.Settling && !m.firstRelease
		m.election.Hear(g.Machine, w.now())
	}
	if w.second < m.readyAt {
		return
	}
	if m.doubt {
		m.election.Doubt()
	}
	if i := slices.IndexFunc(m.heard, func(g greeting) bool { return g.serving }); i >= 0 {
		if server := m.heard[i]; !m.election.Yields(m.Machine, server.freeSlots, w.now()) {
			w.enrol(m, server.from)
		}
	} else if m.election.Decide(m.Machine, w.servers, w.now()).Verdict == Init {
		c := &simCluster{id: m.ID, slots: Slots{{Name: m.ID, Key: m.ID, Taken: w.now()}}}
		w.clusters = append(w.clusters, c)
		w.join(m, c, config.RoleServer)
		m.voted = true
	}
}

func (w *world) enrol(m, server *simMachine) {
	if !w.reaches(m, server) || !w.serving(server) || !w.passes(7, 4) {
		return
	}
	voters, _ := w.voters(server)
	var outcome Outcome
	wanted := Slot{Name: m.ID, Key: m.ID}
	server.cluster.slots, outcome, _ = server.cluster.slots.Claim(wanted, w.servers, voters, w.now())
	switch {
	case !w.passes(1, 2): // the slot is taken, and the answer is lost
	case outcome == Granted:
		w.join(m, server.cluster, config.RoleServer)
	case outcome == Full:
		w.join(m, server.cluster, config.RoleAgent)
	}
}

func (w *world) join(m *simMachine, c *simCluster, role config.Role) {
	m.cluster, m.ClusterID, m.Role, m.MayInit = c, c.id, role, false
	m.votesAt = w.second + 20 + w.IntN(100)
}

// run ends once the storm is over and done reports true, or else at simEnds.
func (w *world) run(done func() bool) {
	for w.second = 0; w.second < simEnds && (w.second <= stormEnds || !done()); w.second++ {
		for _, m := range w.machines {
			switch {
			case w.up(m) && w.second < stormEnds && w.IntN(400) == 0:
				w.crash(m)
			case !w.up(m), w.second < m.readyAt && (m.firstRelease || m.cluster != nil):
			case m.Role == config.RoleServer && !m.voted:
				if w.second >= m.votesAt {
					_, m.voted = w.voters(m)
				}
			case m.cluster != nil && (len(w.clusters) == 1 || m.Role == config.RoleAgent):
			case m.roundEnds == 0:
				w.listen(m)
			case w.second >= m.roundEnds:
				w.conclude(m)
				w.listen(m)
			}
		}
	}
}

// whole reports whether all machines are in one cluster, with just so many voting servers.
func (w *world) whole() bool {
	voting := 0
	for _, m := range w.machines {
		if m.cluster == nil {
			return false
		}
		if m.voted {
			voting++
		}
	}
	return len(w.clusters) == 1 && voting == w.servers && len(w.clusters[0].slots) == w.servers
}

// reportedSplit reports whether there are several clusters, and a server of each says so.
func (w *world) reportedSplit() bool {
	return len(w.clusters) > 1 && !slices.ContainsFunc(w.clusters, func(c *simCluster) bool {
		reports := func(m *simMachine) bool { return m.cluster == c && m.seesRival }
		return len(c.slots) > w.servers || !slices.ContainsFunc(w.machines, reports)
	})
}

func (w *world) String() string {
	text := fmt.Sprintf("%d servers wanted, %.0f%% loss, %d clusters:", w.servers, 100*w.loss, len(w.clusters))
	for _, m := range w.machines {
		text += fmt.Sprintf(" %s is %s of %q;", m.ID, m.Role, m.ClusterID)
	}
	return text
}

func TestSimulationOfAConnectedLAN(t *testing.T) {
	for seed := range uint64(seeds) {
		w := newWorld(seed, false)
		if w.run(w.whole); !w.whole() {
			t.Errorf("seed %d: %s", seed, w)
		}
	}
}

func TestSimulationOfAHealedPartition(t *testing.T) {
	splits := 0
	for seed := range uint64(seeds) {
		w := newWorld(seed, true)
		switch w.run(func() bool { return w.whole() || w.reportedSplit() }); {
		case w.reportedSplit():
			splits++
		case !w.whole():
			t.Errorf("seed %d: %s", seed, w)
		}
	}
	t.Logf("%d of %d ended in a reported split", splits, seeds)
	if splits == 0 || splits == seeds {
		t.Error("only one of the two endings was tried")
	}
}
