//go:build linux

package sim

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestMachinesThatStartTogetherMakeOneClusterWithItsServers(t *testing.T) {
	t.Parallel()
	Run(t, Setup{Config: Config{Servers: 3}}, func(w *World) {
		w.AwaitJoined(w.Start(slices.Repeat([]config.Role{auto}, 7)...)...)
		clusters := w.K3s.Clusters()
		expect(w, len(clusters) == 1 && len(clusters[0].Members()) == 3, "there is one etcd, of three")
	})
}

func TestAnyMemberKeepsANewMachineFromStartingACluster(t *testing.T) {
	joined(t, 1, 1, func(w *World, all []*Machine) {
		all[0].PowerCut()
		w.AwaitBlocked(w.Start(auto)[0], reason.NoServer)
		w.Sleep(10 * time.Minute)
	})
}

func TestAServerThatHasLostItsDataStartsNoCluster(t *testing.T) {
	for code, lose := range map[reason.Code]func(*Machine){
		reason.NoServer:      (*Machine).ReplaceDisk,
		reason.DatastoreLost: (*Machine).DeleteDatastore,
	} {
		t.Run(string(code), func(t *testing.T) {
			joined(t, 1, 0, func(w *World, all []*Machine) {
				all[0].PowerCut()
				lose(all[0])
				all[0].PowerOn()
				w.AwaitBlocked(all[0], code)
				all[0].StartK3s()
				w.Sleep(10 * time.Minute)
				expect(w, len(w.K3s.Clusters()) == 1, "there is no second datastore")
			})
		})
	}
}

func TestASpareThatBootsOutOfReachGetsNobody(t *testing.T) {
	joined(t, 1, 1, func(w *World, all []*Machine) {
		_, err := w.Owner.Backup() // the first command pins the cluster
		w.Must(err)
		spare := w.Add(auto)
		w.Partition(spare)
		spare.PowerOn()
		w.AwaitJoined(spare)
		w.Partition()
		awaitWarning(w, all[0], reason.TwoClusters)
		awaitWarning(w, spare, reason.TwoClusters)
		w.AwaitBlocked(w.Start(agent)[0], reason.TwoClusters)
		_, err = w.Second.Backup()
		refused(w, err, "two clusters")
		all[0].PowerCut()
		_, err = w.Owner.Backup()
		refused(w, err, "serves another")
	})
}

func TestANameGoesToASecondKeyOnlyByApproval(t *testing.T) {
	joined(t, 1, 1, func(w *World, all []*Machine) {
		twin := w.AddTwin(all[1], agent)
		twin.PowerOn()
		w.AwaitBlocked(twin, reason.NameTaken)
		all[1].PowerCut()
		w.Must(w.Owner.Approve(twin))
		w.AwaitJoined(twin)
		all[1].PowerOn()
		w.AwaitBlocked(all[1], reason.NameTaken)
	})
}

func TestAServerWithABlankDiskTakesItsSlotByApproval(t *testing.T) {
	joined(t, 3, 0, func(w *World, all []*Machine) {
		m := all[0]
		m.PowerCut()
		m.ReplaceDisk()
		m.PowerOn()
		w.AwaitBlocked(m, reason.NameTaken)
		w.Must(w.Owner.Approve(m))
		w.AwaitJoined(all...)
		expect(w, len(m.K3s.Cluster().Members()) == 3, "etcd has three members")
	})
}

// atEveryWrite repeats a case with the power of its machine cut at one point of a write after another.
// prepare returns that machine, and then the work that is cut short.
func atEveryWrite(t *testing.T, servers int, prepare func(*World) (*Machine, func())) {
	t.Parallel()
	for n, cut := 1, true; cut && !t.Failed(); n++ {
		setup := Setup{Config: Config{Servers: servers}, Stretch: true, Rerun: fmt.Sprint("the cut is at point ", n)}
		Run(t, setup, func(w *World) {
			m, work := prepare(w)
			m.CutAtWrite(n, 0)
			work()
			w.AwaitJoined(w.Machines()...)
			cut = m.get().boots > 1
			expect(w, cut || n > 4, "the work has writes to cut")
			w.Settle()
		})
	}
}

func TestAPowerCutAtAnyWriteEndsInAJoinedNode(t *testing.T) {
	// last is the last of these roles, which boots once the others have joined.
	last := func(roles ...config.Role) func(*World) (*Machine, func()) {
		return func(w *World) (*Machine, func()) {
			w.AwaitJoined(w.Start(roles[:len(roles)-1]...)...)
			m := w.Add(roles[len(roles)-1])
			return m, m.PowerOn
		}
	}
	during := func(command func(*Laptop) error) func(*World) (*Machine, func()) {
		return func(w *World) (*Machine, func()) {
			m := w.Start(auto)[0]
			w.AwaitJoined(m)
			return m, func() { _ = command(w.Owner) } // it may fail at the cut
		}
	}
	apply := func(op *Laptop) error { return op.Apply(func(c *Config) { c.File, c.Setting = 1, 1 }) }
	t.Run("the only server", func(t *testing.T) { atEveryWrite(t, 1, last(auto)) })
	t.Run("the first server of etcd", func(t *testing.T) { atEveryWrite(t, 3, last(config.RoleInit)) })
	t.Run("the second", func(t *testing.T) { atEveryWrite(t, 3, last(config.RoleInit, server)) })
	t.Run("an agent", func(t *testing.T) { atEveryWrite(t, 1, last(auto, agent)) })
	t.Run("token rotate", func(t *testing.T) { atEveryWrite(t, 1, during((*Laptop).RotateToken)) })
	t.Run("apply", func(t *testing.T) { atEveryWrite(t, 1, during(apply)) })
}
