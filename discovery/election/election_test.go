package election

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/config"
)

var epoch = time.Unix(1e9, 0)

func auto(id string) Machine {
	return Machine{ID: id, Role: config.RoleAuto, MayFound: true, Ready: true}
}

func with(m Machine, change func(*Machine)) Machine {
	change(&m)
	return m
}

func TestDecide(t *testing.T) {
	self := auto("m")
	for name, tc := range map[string]struct {
		self    Machine
		servers int
		heard   []Machine
		want    Verdict
	}{
		"alone":                       {self, 1, nil, Found},
		"its own echo":                {self, 3, []Machine{self}, TooFew},
		"first in order":              {self, 1, []Machine{auto("z")}, Found},
		"second in order":             {self, 1, []Machine{auto("a")}, Defer},
		"wired goes first":            {self, 1, []Machine{with(auto("z"), func(m *Machine) { m.Wired = true })}, Defer},
		"a fixed address goes first":  {self, 1, []Machine{with(auto("z"), func(m *Machine) { m.Static = true })}, Defer},
		"a blocked one is passed":     {self, 1, []Machine{with(auto("a"), func(m *Machine) { m.Ready = false })}, Found},
		"a blocked init is awaited":   {self, 1, []Machine{{ID: "z", Role: config.RoleInit, MayFound: true}}, Defer},
		"a blocked agent vetoes":      {self, 1, []Machine{{ID: "z", Role: config.RoleAgent, ClusterID: "c"}}, Vetoed},
		"a member vetoes init":        {with(self, func(m *Machine) { m.Role = config.RoleInit }), 1, []Machine{{ID: "z", ClusterID: "c"}}, Vetoed},
		"a majority":                  {self, 3, []Machine{auto("z")}, Found},
		"a minority":                  {self, 5, []Machine{auto("z")}, TooFew},
		"agents make no majority":     {self, 3, []Machine{{ID: "z", Role: config.RoleAgent, Ready: true}}, TooFew},
		"servers do, without a claim": {self, 3, []Machine{{ID: "a", Role: config.RoleServer, Ready: true}}, Found},
	} {
		var e Election
		if got := e.Decide(tc.self, tc.servers, epoch).Verdict; got != Listen {
			t.Errorf("%s: the first verdict is %d", name, got)
		}
		for _, m := range tc.heard {
			e.Hear(m, epoch.Add(Window))
		}
		if got := e.Decide(tc.self, tc.servers, epoch.Add(Window)).Verdict; got != tc.want {
			t.Errorf("%s: the verdict is %d, want %d", name, got, tc.want)
		}
	}
}

func TestTime(t *testing.T) {
	var e Election
	verdict := func(after time.Duration) Verdict { return e.Decide(auto("m"), 1, epoch.Add(after)).Verdict }
	verdict(0)
	e.Deaf()
	if verdict(Window) != Listen || verdict(2*Window-time.Second) != Listen || verdict(2*Window) != Found {
		t.Error("a lost link does not start the window again")
	}
	e.Hear(auto("a"), epoch)
	if verdict(Memory-time.Second) != Defer || verdict(Memory) != Found {
		t.Error("a silent candidate does not keep its place for just so long")
	}
	e.Hear(Machine{ID: "b", ClusterID: "c"}, epoch)
	if verdict(1000*time.Hour) != Vetoed {
		t.Error("a member was forgotten")
	}
}

// Machines power on in any order, reboot, and miss each other. Exactly one may found.
func TestSimulation(t *testing.T) {
	type machine struct {
		Machine
		Election
		upAt int
	}
	for seed := range uint64(2000) {
		r := rand.New(rand.NewPCG(seed, 0))
		servers := 1 + 2*r.IntN(3)
		all := make([]*machine, servers+r.IntN(4))
		for i := range all {
			all[i] = &machine{Machine: auto(fmt.Sprint(i)), upAt: r.IntN(1 + r.IntN(120))}
			all[i].Wired, all[i].Static = r.IntN(2) == 0, r.IntN(4) == 0
		}
		founders := 0
		for second := range 600 {
			now := epoch.Add(time.Duration(second) * time.Second)
			for i, m := range all {
				// A round takes some seconds.
				if second < m.upAt || m.ClusterID != "" || (second+i)%4 != 0 {
					continue
				}
				if second < 200 && r.IntN(50) == 0 {
					m.Election, m.upAt = Election{}, second+20+r.IntN(40)
					continue
				}
				for _, other := range all {
					// A round asks several times, so few are lost whole.
					if second >= other.upAt && r.IntN(20) > 0 {
						m.Hear(other.Machine, now)
					}
				}
				if m.Decide(m.Machine, servers, now).Verdict == Found {
					m.ClusterID = m.ID
					founders++
				}
			}
		}
		if founders != 1 {
			t.Errorf("seed %d: %d of %d machines founded", seed, founders, len(all))
		}
	}
}
