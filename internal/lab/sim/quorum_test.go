//go:build linux

package sim

import (
	"errors"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/sim/fakek3s"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func TestNoCommandStopsAServerThatTheQuorumNeeds(t *testing.T) {
	commands := func(op *Laptop, m *Machine) []func() error {
		return []func() error{
			func() error { return op.Reboot(m) },
			func() error { return op.Install(m) },
			func() error { return op.Move(m) },
			func() error { return op.Apply(func(c *Config) { c.Setting++ }) },
			op.RotateToken,
		}
	}
	for name, stop := range map[string]func(*Machine){
		"another is off":      (*Machine).PowerCut,
		"another's k3s hangs": func(m *Machine) { m.HangK3s(fakek3s.Etcd) },
		"another has no disk": func(m *Machine) { m.SetDisk(Pulled) },
	} {
		t.Run(name, func(t *testing.T) {
			joined(t, 3, 0, func(w *World, all []*Machine) {
				// Its Node is still Ready, and its node has not yet noticed.
				stop(all[2])
				for _, command := range commands(w.Owner, all[0]) {
					refused(w, command(), "")
				}
				refused(w, w.Owner.Remove(all[1]), "")
				expect(w, all[0].K3s.Cluster().HasQuorum(), "etcd has its quorum")
			})
		})
	}
	t.Run("there are two voters", func(t *testing.T) {
		t.Parallel()
		Run(t, Setup{Config: Config{Servers: 3}}, func(w *World) {
			all := w.Start(auto, auto)
			w.AwaitJoined(all...)
			for _, command := range commands(w.Owner, all[0]) {
				refused(w, command(), "two voters")
			}
			w.Must(w.Owner.Forced().Reboot(all[0]))
			w.Settle()
		})
	})
}

func TestNoAnswerAboutTheQuorumMeansNo(t *testing.T) {
	joined(t, 3, 0, func(w *World, all []*Machine) {
		each(all, func(m *Machine) { m.HangK3s(fakek3s.API) })
		refused(w, w.Owner.Reboot(all[0]), "no server says whether etcd can do without a")
		w.AwaitBlocked(all[0], reason.K3sUnhealthy) // not no-quorum, since etcd has one
		w.Must(w.Owner.Forced().Reboot(all[0]))
	})
}

func TestTwoOperatorsStopOneServerAtATime(t *testing.T) {
	joined(t, 3, 0, func(w *World, all []*Machine) {
		// A server that drains is still up, so etcd alone cannot tell.
		for _, m := range all {
			m.K3s.Cluster().AddPod("pod-"+m.Name, m.Name, 40*time.Second, false)
		}
		first := w.Go(func() error { return w.Owner.Reboot(all[0]) })
		w.Sleep(10 * time.Second)
		refused(w, w.Second.Reboot(all[1]), "a has the lock for a reboot by "+trust.Owner)
		w.Must(first())
		w.Must(w.Second.Reboot(all[1]))
	})
}

func TestAServerReturnsTheLockOfAnOperatorWhoHasGone(t *testing.T) {
	joined(t, 3, 0, func(w *World, all []*Machine) {
		refused(w, interrupted(w, 15*time.Second).Reboot(all[0]), "")
		w.Sleep(90 * time.Second)
		w.Must(w.Second.Reboot(all[1]))
	})
}

func TestCertificatesAreRenewedOnlyWithAQuorumToSpare(t *testing.T) {
	joined(t, 3, 0, func(w *World, all []*Machine) {
		all[2].PowerCut()
		w.Sleep(time.Minute)
		each(all, func(m *Machine) { m.SetClock(RTC, 350*24*time.Hour) })
		each(all[:2], (*Machine).RestartProgram) // or it would look only tomorrow
		awaitWarning(w, all[0], reason.RenewalWaiting)
		awaitWarning(w, all[1], reason.RenewalWaiting)
		all[2].PowerOn()
		w.Await("both have renewed", time.Hour, func() error {
			return errors.Join(logged(w, all[0], "renewing"), logged(w, all[1], "renewing"))
		})
	})
}

func TestANewTokenIsTakenOnlyWithAQuorumToSpare(t *testing.T) {
	joined(t, 3, 0, func(w *World, all []*Machine) {
		refused(w, interrupted(w, 5*time.Second).RotateToken(), "")
		w.AwaitJoined(all...)
		all[2].PowerCut()
		awaitWarning(w, all[1], reason.TokenBehind)
		all[2].PowerOn()
		w.Await("b has the token", time.Hour, func() error { return logged(w, all[1], "taking the new server token") })
	})
}

func TestServersThatHaveMissedAChangeTakeItInTurn(t *testing.T) {
	joined(t, 5, 0, func(w *World, all []*Machine) {
		each(all[3:], (*Machine).PowerCut)
		w.Must(w.Owner.Forced().Apply(func(c *Config) { c.Setting++ }))
		all[0].PowerCut()
		each(all[3:], (*Machine).PowerOn)
		w.Await("both have it", time.Hour, func() error {
			return errors.Join(logged(w, all[3], "has revision"), logged(w, all[4], "has revision"))
		})
	})
}

func TestApproveTakesNoLiveServerOut(t *testing.T) {
	joined(t, 3, 0, func(w *World, all []*Machine) {
		spare, twin := w.Add(server), w.AddTwin(all[1], server)
		each([]*Machine{spare, twin}, (*Machine).PowerOn)
		w.AwaitBlocked(spare, reason.NoSlot)
		w.AwaitBlocked(twin, reason.NameTaken)
		refused(w, w.Owner.Approve(twin), "another machine")
		all[2].K3s.Cluster().DeleteNode("c")
		refused(w, w.Owner.Approve(spare), "slots is filled")
		w.Settle()
		w.AwaitJoined(all...)
	})
}
