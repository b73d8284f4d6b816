package election

import (
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
)

var epoch = time.Unix(1e9, 0)

func auto(id string) Machine {
	return Machine{ID: id, Role: config.RoleAuto, MayInit: true, Ready: true}
}

func with(m Machine, change func(*Machine)) Machine {
	change(&m)
	return m
}

func TestDecide(t *testing.T) {
	self := auto("m")
	wired := with(auto("z"), func(m *Machine) { m.Wired = true })
	static := with(auto("z"), func(m *Machine) { m.Static = true })
	blocked := with(auto("a"), func(m *Machine) { m.Ready = false })
	asInit := with(self, func(m *Machine) { m.Role = config.RoleInit })
	for name, tc := range map[string]struct {
		self    Machine
		servers int
		heard   []Machine
		want    Verdict
	}{
		"alone":                       {self, 1, nil, Init},
		"its own echo":                {self, 3, []Machine{self}, TooFew},
		"first in order":              {self, 1, []Machine{auto("z")}, Init},
		"second in order":             {self, 1, []Machine{auto("a")}, Defer},
		"wired goes first":            {self, 1, []Machine{wired}, Defer},
		"a fixed address goes first":  {self, 1, []Machine{static}, Defer},
		"a blocked one is awaited":    {self, 1, []Machine{blocked}, Listen},
		"a blocked init is awaited":   {self, 1, []Machine{{ID: "z", Role: config.RoleInit, MayInit: true}}, Defer},
		"a blocked agent vetoes":      {self, 1, []Machine{{ID: "z", Role: config.RoleAgent, ClusterID: "c"}}, Vetoed},
		"a member vetoes init":        {asInit, 1, []Machine{{ID: "z", ClusterID: "c"}}, Vetoed},
		"one that awaits its disk":    {self, 1, []Machine{{ID: "z", Settling: true}}, Listen},
		"a majority":                  {self, 3, []Machine{auto("z")}, Init},
		"a minority":                  {self, 5, []Machine{auto("z")}, TooFew},
		"agents make no majority":     {self, 3, []Machine{{ID: "z", Role: config.RoleAgent, Ready: true}}, TooFew},
		"servers do, without a claim": {self, 3, []Machine{{ID: "a", Role: config.RoleServer, Ready: true}}, Init},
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
	if verdict(Window) != Listen || verdict(2*Window-time.Second) != Listen || verdict(2*Window) != Init {
		t.Error("a lost link does not start the window again")
	}
	e.Hear(auto("a"), epoch)
	if verdict(Memory-time.Second) != Defer || verdict(Memory) != Init {
		t.Error("a silent candidate does not keep its place for just so long")
	}
	e.Hear(Machine{ID: "b", ClusterID: "c"}, epoch)
	if verdict(1000*time.Hour) != Vetoed {
		t.Error("a member was forgotten")
	}
}

func TestABlockedMachineIsPassedAfterASecondWindow(t *testing.T) {
	var e Election
	e.Listen(auto("m"), epoch)
	for _, after := range []time.Duration{Window, 2*Window - time.Second, 2 * Window} {
		e.Hear(with(auto("a"), func(m *Machine) { m.Ready = false }), epoch.Add(after))
		if got := e.Decide(auto("m"), 1, epoch.Add(after)).Verdict; (got == Init) != (after == 2*Window) {
			t.Errorf("after %v the verdict is %d", after, got)
		}
	}
}

func TestOnlyACandidateWithRivalsListensOnOnceItIsReady(t *testing.T) {
	var e Election
	self, late := auto("m"), epoch.Add(Window-time.Second)
	e.Listen(self, epoch)
	e.Ready(late)
	if left := e.Listen(self, late); left != time.Second {
		t.Errorf("alone, %v is left", left)
	}
	e.Hear(auto("z"), late)
	if e.Decide(self, 1, epoch.Add(Window)).Verdict != Listen || e.Decide(self, 1, late.Add(handover)).Verdict != Init {
		t.Error("it does not give a rival that has passed it over just so long")
	}
}

func TestDoubtDelaysInitButCannotPreventIt(t *testing.T) {
	var e Election
	verdict := func(after time.Duration, doubt bool) Verdict {
		if doubt {
			e.Doubt()
		}
		return e.Decide(auto("m"), 1, epoch.Add(after)).Verdict
	}
	verdict(0, false)
	if verdict(Window, true) != Listen || verdict(Window, false) != Init || verdict(doubtTimeout, true) != Init {
		t.Error("doubt does not last for just its round, and just so long")
	}
}

func TestClaim(t *testing.T) {
	a, b, gone := Slot{Name: "a", Key: "A", Taken: epoch}, Slot{Name: "b", Key: "B", Taken: epoch}, Slot{Name: "gone"}
	self := Slot{Name: "m", Key: "M"}
	for name, tc := range map[string]struct {
		slots  Slots
		voters []string
		after  time.Duration
		want   Outcome
		grows  bool
	}{
		"a free slot":               {Slots{a}, []string{"a"}, 0, Granted, true},
		"its own slot again":        {Slots{a, self, b}, nil, 0, Granted, false},
		"one at a time":             {Slots{a, b}, []string{"a"}, JoinTimeout - time.Second, Queued, false},
		"one that never came":       {Slots{a, b}, []string{"a"}, JoinTimeout, Granted, true},
		"a dead server keeps it":    {Slots{a, b, {Name: "c", Key: "C"}}, []string{"a", "b"}, JoinTimeout, Full, false},
		"its name with another key": {Slots{{Name: "m", Key: "old"}}, nil, 0, Contested, false},
		"a removed server's slot":   {Slots{a, b, gone}, []string{"a", "b"}, 0, Vacancy, false},
		"its own, after a removal":  {Slots{a, {Name: "m"}}, []string{"a"}, 0, Vacancy, false},
		"a free one beside that":    {Slots{a, gone}, []string{"a"}, 0, Granted, true},
	} {
		after, got, _ := tc.slots.Claim(self, 3, tc.voters, epoch.Add(tc.after))
		if got != tc.want || len(after) > len(tc.slots) != tc.grows {
			t.Errorf("%s: the outcome is %d with the slots %v, want %d", name, got, after, tc.want)
		}
	}
}

func TestASecondClusterOutlastsARoundOfLostPackets(t *testing.T) {
	var e Election
	now := time.Unix(1e9, 0)
	e.Clusters([]string{"b", "a"}, now)
	if got := e.Clusters([]string{"b"}, now.Add(5*time.Second)); len(got) != 2 {
		t.Errorf("a round later there are %q", got)
	}
	if got := e.Clusters([]string{"b"}, now.Add(time.Minute)); len(got) != 1 || got[0] != "b" {
		t.Errorf("a minute later there are %q", got)
	}
}
