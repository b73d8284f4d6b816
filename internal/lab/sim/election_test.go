//go:build linux

package sim

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// diskWait is that of a real machine whose disks have only just appeared.
const diskWait = 10 * time.Second

// untilLogged returns how long it takes until a machine logs text.
func untilLogged(w *World, m *Machine, text string) time.Duration {
	began := time.Now()
	for count(w, m, text) == 0 {
		expect(w, time.Since(began) < awaitLimit, "%s logs %q", m, text)
		w.Sleep(100 * time.Millisecond)
	}
	return time.Since(began)
}

func expectOneCluster(w *World) {
	w.AwaitJoined(w.Machines()...)
	expect(w, len(w.K3s.Clusters()) == 1, "there is one cluster, not %d", len(w.K3s.Clusters()))
}

func TestTheDiskWaitRunsWithinTheWindow(t *testing.T) {
	t.Parallel()
	Run(t, Setup{Config: Config{Servers: 1}}, func(w *World) {
		first, second := w.Add(auto), w.Add(agent)
		first.SetDiskWait(diskWait)
		first.PowerOn()
		took := untilLogged(w, first, "starting k3s")
		expect(w, took >= election.Window && took < election.Window+time.Second, "it takes the window, not %v", took)

		w.AwaitJoined(first)
		second.SetDiskWait(diskWait)
		second.PowerOn()
		took = untilLogged(w, second, "starting k3s")
		expect(w, took >= diskWait && took < diskWait+time.Second/2, "an agent takes the disk wait, not %v", took)
	})
}

func TestAMemberStartsK3sAsSoonAsItHasALink(t *testing.T) {
	joined(t, 1, 1, func(w *World, all []*Machine) {
		for _, m := range all {
			m.PowerCut()
			m.SetLink(false)
			m.PowerOn()
			w.Sleep(time.Minute + time.Second/2)
			before := count(w, m, "starting k3s")
			m.SetLink(true)
			w.Sleep(time.Millisecond)
			expect(w, count(w, m, "starting k3s") == before+1, "%s has started k3s", m)
		}
	})
}

// All cards are flashed anew, and the only server's disk is the slowest to appear.
func TestNobodyStartsAClusterWhileAnOldDiskMayAppear(t *testing.T) {
	for _, slow := range []time.Duration{diskWait, 2 * election.Window, 100 * time.Second} {
		t.Run(slow.String(), func(t *testing.T) {
			joined(t, 1, 0, func(w *World, all []*Machine) {
				all[0].PowerCut()
				all[0].Reflash()
				all[0].SetDiskWait(slow)
				w.Sleep(firmwareTime)
				all[0].PowerOn()
				w.Start(auto)
				expectOneCluster(w)
			})
		})
	}
}

func TestAClusterThatIsHeardLateInTheWindowIsJoined(t *testing.T) {
	for _, late := range []time.Duration{time.Second, diskWait, election.Window - 2*time.Second} {
		t.Run(late.String(), func(t *testing.T) {
			joined(t, 1, 0, func(w *World, _ []*Machine) {
				m := w.Add(auto)
				m.SetDiskWait(diskWait)
				w.Partition(m)
				m.PowerOn()
				w.Sleep(late)
				w.Partition()
				expectOneCluster(w)
			})
		})
	}
}

func TestAMemberThatWasHeardOnlyDuringTheDiskWaitVetoes(t *testing.T) {
	joined(t, 1, 0, func(w *World, all []*Machine) {
		m := w.Add(auto)
		m.SetDiskWait(diskWait)
		m.PowerOn()
		w.Sleep(time.Second)
		all[0].PowerCut()
		w.AwaitBlocked(m, reason.NoServer)
		all[0].PowerOn()
		expectOneCluster(w)
	})
}

func TestTheWindowBeginsAtTheLastTimeThatTheLinkComesUp(t *testing.T) {
	t.Parallel()
	for _, at := range []time.Duration{0, 3 * time.Second, diskWait + time.Second, election.Window - time.Second/2} {
		for _, down := range []time.Duration{time.Millisecond, 4 * time.Second, time.Minute} {
			rerun := fmt.Sprintf("the link is down at %v for %v", at, down)
			Run(t, Setup{Config: Config{Servers: 1}, Rerun: rerun}, func(w *World) {
				m := w.Add(auto)
				m.SetDiskWait(diskWait)
				m.PowerOn()
				w.Sleep(at)
				m.SetLink(false)
				w.Sleep(down)
				m.SetLink(true)
				took := untilLogged(w, m, "starting k3s")
				expect(w, took >= election.Window && took < election.Window+3*time.Second, "it took %v", took)
			})
		}
	}
}

// The better candidate becomes ready just as the other stops waiting for it.
func TestACandidateThatWasPassedOverDoesNotStartASecondCluster(t *testing.T) {
	t.Parallel()
	for wait := 119 * time.Second; wait < 124*time.Second; wait += time.Second {
		Run(t, Setup{Config: Config{Servers: 1}, Rerun: fmt.Sprint("the disk wait is ", wait)}, func(w *World) {
			slow := w.Add(auto)
			slow.SetDiskWait(wait)
			slow.PowerOn()
			w.Start(auto)
			expectOneCluster(w)
		})
	}
}

func TestAnOutrankedMachineTakesOverFromALeaderThatIsGone(t *testing.T) {
	t.Parallel()
	Run(t, Setup{Config: Config{Servers: 1}}, func(w *World) {
		all := w.Start(auto, auto, auto)
		w.Sleep(election.Window / 2)
		all[0].PowerCut()
		took := untilLogged(w, all[1], "initialised a cluster")
		expect(w, (took-election.Memory).Abs() < 10*time.Second, "b has waited %v for a", took)
		all[0].PowerOn()
		expectOneCluster(w)
	})
}

func TestTheOnlyMachineThatMayStartAClusterDoesSoBehindChosenServers(t *testing.T) {
	t.Parallel()
	Run(t, Setup{Config: Config{Servers: 1}}, func(w *World) {
		all := w.Start(server, auto)
		took := untilLogged(w, all[1], "initialised a cluster")
		expect(w, took < election.Window+time.Second, "it takes the window, not %v", took)
	})
}

// elect powers on a crowd, and returns how long the choice of a first server takes. The best three become servers.
func elect(w *World, machines int) (took time.Duration, connections int) {
	all := w.Start(slices.Repeat([]config.Role{auto}, machines)...)
	took = untilLogged(w, all[0], "initialised a cluster")
	connections, answers := w.Traffic()
	w.t.Logf("%d machines: %v, %d connections, %d answers to mDNS", machines, took, connections, answers)
	expectOneCluster(w)
	expect(w, slices.Equal(w.servers(), all[:3]), "the servers are the first three, not %v", w.servers())
	return took, connections
}

// `-sim.crowd 200 -v` gives the figures of the manual.
func TestACrowdChoosesAsFastAsThreeWithFewConnectionsEach(t *testing.T) {
	t.Parallel()
	for _, machines := range []int{3, *candidates} {
		Run(t, Setup{Config: Config{Servers: 3, Agents: machines - 3}}, func(w *World) {
			took, connections := elect(w, machines)
			inAll, _ := w.Traffic()
			t.Logf("%d machines: %d connections until all had joined", machines, inAll)
			expect(w, took < election.Window+time.Second, "it takes the window, not %v", took)
			expect(w, connections < 30*machines, "%d machines make fewer connections than %d", machines, connections)
		})
	}
}
