//go:build linux

package sim

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/sim/fakek3s"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// These are cases that the seeded histories have come upon.

// sealed begins `token rotate`, and returns once the first server has sealed the datastore with the new token.
func sealed(w *World, first *Machine) {
	w.Go(w.Owner.RotateToken)
	for count(w, first, "seals the datastore") == 0 {
		w.Sleep(500 * time.Millisecond)
	}
}

func TestNoBackupHasATokenThatCannotOpenIt(t *testing.T) {
	joined(t, 3, 0, func(w *World, all []*Machine) {
		sealed(w, all[0])
		all[0].PowerCut() // so that it tells no other
		_, err := w.Second.Backup()
		refused(w, err, "the server token is being changed")
	})
}

func TestAPowerCutOfAllServersDuringARotationLosesNoCluster(t *testing.T) {
	// The first server has not yet, and has, recorded that the new token is the one.
	for _, after := range []time.Duration{0, 5 * time.Second} {
		t.Run(after.String(), func(t *testing.T) {
			joined(t, 3, 0, func(w *World, all []*Machine) {
				sealed(w, all[0])
				w.Sleep(after)
				each(all, (*Machine).PowerCut)
				each(all, (*Machine).PowerOn)
				w.AwaitJoined(all...)
			})
		})
	}
}

func TestARemovedServerGetsNoNewTokenDuringAnOutage(t *testing.T) {
	joined(t, 5, 0, func(w *World, all []*Machine) {
		gone, left := all[4], all[:4]
		removed := gone.get().listener.Credential()
		gone.PowerCut()
		w.Must(w.Owner.Remove(gone))
		w.Must(w.Owner.RotateToken())
		each(left[1:], (*Machine).PowerCut)
		w.AwaitBlocked(left[0], reason.NoQuorum)
		at := netip.AddrPortFrom(left[0].Addr, protocol.Port)
		server, err := protocol.Greet(w.ctx, port{w: w}, removed, at)
		w.Must(err)
		_, err = protocol.GetToken.Call(w.ctx, removed, server, protocol.None{})
		refused(w, err, "not one of its servers")
	})
}

func TestNoCommandGoesToAServerThatARestoreHasReplaced(t *testing.T) {
	t.Parallel()
	Run(t, Setup{Config: Config{Servers: 1}}, func(w *World) {
		all := w.Start(auto, auto)
		w.AwaitJoined(all...)
		saved, err := w.Owner.Backup()
		w.Must(err)
		w.Must(w.Owner.Restore(saved, all[1]))
		expect(w, all[0].Joined() == nil, "the former server has not yet heard of it")
		refused(w, w.Owner.Remove(all[1]), "last server")
		w.Settle()
	})
}

func TestATrialThatCannotEndDoesNotWearTheBootDisk(t *testing.T) {
	joined(t, 1, 0, func(w *World, all []*Machine) {
		refused(w, interrupted(w, 20*time.Second).ApplyBad(), "")
		all[0].SetDisk(ReadOnly)
		w.Sleep(5 * time.Minute)
		w.Must(logged(w, all[0], "cannot end the trial"))
	})
}

func TestARestoreBringsBackNoCordonOfARemoval(t *testing.T) {
	joined(t, 3, 0, func(w *World, all []*Machine) {
		all[0].K3s.Cluster().AddPod("slow", "c", 30*time.Second, false)
		removal := w.Go(func() error { return w.Owner.Remove(all[2]) })
		w.Sleep(10 * time.Second)
		saved, err := w.Second.Backup()
		w.Must(errors.Join(err, removal()))
		w.Must(w.Owner.Restore(saved, all[2]))
	})
}

func TestAServerStaysInEtcdUntilItsRemovalIsFinished(t *testing.T) {
	joined(t, 3, 0, func(w *World, all []*Machine) {
		begin := func(m *Machine) {
			w.Must(w.Owner.Do("remove, cut short", func(ctx context.Context, op *operator.Operator) error {
				r, err := op.PlanRemoval(ctx, protocol.Removal{Name: m.Name})
				if err == nil {
					_, err = protocol.BeginRemoval.Call(ctx, op.Credential, r.Server, r.Removal)
				}
				return err
			}))
		}
		// Only the first is recorded as leaving.
		begin(all[1])
		all[2].PowerCut()
		begin(all[2])
		all[2].PowerOn()
		w.Sleep(6 * time.Minute)
		expect(w, count(w, all[2], "leaving the cluster") == 0, "c still votes")
		w.Must(w.Owner.Remove(all[1]))
		w.Must(w.Owner.Remove(all[2]))
	})
}

func TestAnAgentIsNotShutOutByThePasswordOfItsNamesFormerHolder(t *testing.T) {
	joined(t, 1, 0, func(w *World, _ []*Machine) {
		former := w.Start(agent)[0]
		for count(w, former, "starting k3s-agent") == 0 {
			w.Sleep(500 * time.Millisecond)
		}
		former.HangK3s(fakek3s.All)
		twin := w.AddTwin(former, agent)
		twin.PowerOn()
		w.AwaitBlocked(twin, reason.NameTaken)
		twin.PowerCut()
		w.Must(w.Owner.Approve(twin))
		former.HangK3s(0) // its token is still good
		w.Sleep(10 * time.Second)
		twin.PowerOn()
		w.AwaitJoined(twin)
	})
}

func TestACandidateWhoseDiskWasAwayListensAgain(t *testing.T) {
	t.Parallel()
	// The others start their cluster after about 20 s.
	for back := 14 * time.Second; back < 22*time.Second; back += 500 * time.Millisecond {
		Run(t, Setup{Config: Config{Servers: 3}, Rerun: fmt.Sprint("the disk is back after ", back)}, func(w *World) {
			first := w.Start(auto)[0]
			w.AwaitBlocked(first, reason.TooFewServers)
			first.SetDisk(Pulled)
			w.Start(auto, auto)
			w.Sleep(back)
			first.SetDisk(Healthy)
			w.AwaitJoined(first)
		})
	}
}

func TestAServerThatHasMissedATokenMakesNoOtherInItsPlace(t *testing.T) {
	joined(t, 5, 0, func(w *World, all []*Machine) {
		all[0].Stick(4 * time.Minute) // its k3s runs on
		w.Sleep(80 * time.Second)
		w.Must(w.Owner.RotateToken())
		w.Sleep(2 * time.Minute)
		expect(w, count(w, all[0], "taking the new server token") == 0, "a has not needed it yet")
		refused(w, w.Owner.RotateToken(), "run this again")
		w.AwaitJoined(all...)
		w.Must(w.Owner.RotateToken())
		w.Must(w.Owner.RebootAll())
	})
}

func TestTheNameOfAServerThatIsJoiningGoesToNoOther(t *testing.T) {
	t.Parallel()
	Run(t, Setup{Config: Config{Servers: 3}}, func(w *World) {
		w.AwaitJoined(w.Start(config.RoleInit)...)
		joining := w.Start(server)[0]
		for count(w, joining, "starting k3s") == 0 {
			w.Sleep(500 * time.Millisecond)
		}
		joining.HangK3s(fakek3s.All)
		twin := w.AddTwin(joining, server)
		twin.PowerOn()
		w.AwaitBlocked(twin, reason.NameTaken)
		refused(w, w.Owner.Approve(twin), "is still joining")
		joining.HangK3s(0)
		w.Settle()
	})
}

func TestAServerThatLeavesForARestoreDoesNotGoBack(t *testing.T) {
	joined(t, 5, 0, func(w *World, all []*Machine) {
		saved, err := w.Owner.Backup()
		w.Must(err)
		// Three go on as they were, and only the last hears of the restore.
		each(all[1:4], func(m *Machine) { m.Stick(4 * time.Minute) })
		w.Partition(all[1:4]...)
		w.Must(w.Owner.Restore(saved, all[0]))
		for count(w, all[4], "leaving the cluster") == 0 {
			w.Sleep(time.Second)
		}
		all[0].PowerCut()
		w.Partition()
		w.Sleep(6 * time.Minute)
		expect(w, all[1].Joined() == nil && count(w, all[4], "enrolled") == 1, "e waits for the restored server")
	})
}

func TestARebootDoesNotTakeATwinForTheMachine(t *testing.T) {
	joined(t, 1, 1, func(w *World, all []*Machine) {
		twin := w.AddTwin(all[1], agent)
		twin.PowerOn()
		w.AwaitBlocked(twin, reason.NameTaken)
		all[1].HangK3s(fakek3s.All) // so that the command waits only for an answer
		w.Sleep(time.Minute)
		w.Must(w.Owner.Reboot(all[1]))
		expect(w, all[1].get().boots == 2, "it has booted again")
	})
}
