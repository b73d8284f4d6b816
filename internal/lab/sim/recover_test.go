//go:build linux

package sim

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestRecoverRefusesWhileThereIsAQuorum(t *testing.T) {
	joined(t, 3, 1, func(w *World, all []*Machine) {
		refused(w, w.Owner.Recover(all[0]), "has a quorum")
		each(all, (*Machine).PowerCut)
		each(all[:2], (*Machine).PowerOn)
		w.Await("both answer", time.Minute, func() error {
			_, err := all[1].Status()
			return err
		})
		refused(w, w.Owner.Recover(all[0]), "quorum")
	})
}

func TestANewMachineTakesADeadServersSlot(t *testing.T) {
	joined(t, 3, 1, func(w *World, all []*Machine) {
		each(all[:2], (*Machine).PowerCut)
		w.AwaitBlocked(all[2], reason.NoQuorum)
		report, err := w.Owner.Status()
		w.Must(err)
		expect(w, strings.Contains(report.Machines[0].Reason.Next, "prole-image recover"), "status advises it")
		w.Must(w.Owner.Recover(all[2]))
		w.AwaitJoined(append(w.Start(server, server), all[3])...)
		each(all[:2], (*Machine).PowerOn)
		w.Settle()
		for _, old := range all[:2] {
			expect(w, !old.get().holder.IsServer() && old.K3s.Cluster() == all[2].K3s.Cluster(), "%s is an agent", old)
		}
	})
}

// The cluster has gone on for a day meanwhile, which the recovery would throw away.
func TestARecoveryThatAPowerCutHeldUpYieldsToAQuorum(t *testing.T) {
	joined(t, 3, 0, func(w *World, all []*Machine) {
		datastore := all[0].K3s.Cluster()
		each(all[1:], (*Machine).PowerCut)
		w.AwaitBlocked(all[0], reason.NoQuorum)
		all[0].CutAtWrite(8, 10*time.Minute)
		expect(w, w.Owner.Recover(all[0]) != nil && !all[0].On(), "the recovery is cut short")
		each(all[1:], (*Machine).PowerOn)
		w.Sleep(10 * time.Minute)
		w.AwaitJoined(all...)
		w.Must(logged(w, all[0], "the recovery has failed"))
		expect(w, all[0].K3s.Cluster() == datastore, "it is a member as before")
	})
}

func TestAPowerCutAtAnyWriteOfARecoveryLosesNothing(t *testing.T) {
	t.Parallel()
	for n, cut := 1, true; cut && !t.Failed(); n++ {
		Run(t, Setup{Config: Config{Servers: 3}, Stretch: true}, func(w *World) {
			all := w.Start(auto, auto, auto)
			w.AwaitJoined(all...)
			m := all[1]
			m.K3s.Cluster().AddPod("kept", m.Name, 0, false)
			all[0].PowerCut()
			all[2].PowerCut()
			w.AwaitBlocked(m, reason.NoQuorum)
			m.CutAtWrite(n, 0)
			if err := w.Owner.Recover(m); err != nil && n == 1 {
				w.Sleep(time.Minute)
				w.Must(w.Owner.Recover(m)) // the request was not recorded
			}
			w.AwaitJoined(m)
			cut = m.get().boots > 1
			expect(w, cut || n > 8, "a recovery has writes to cut")
			expect(w, len(m.K3s.Cluster().Pods()) == 1, "the pod is there after a cut at point %d", n)
		})
	}
}

// withBackups starts three servers that share a directory, and take a backup every ten minutes.
func withBackups(t *testing.T, script func(w *World, all []*Machine, files func() []string)) {
	t.Parallel()
	Run(t, Setup{Config: Config{Servers: 3, Backups: true}, Stretch: true}, func(w *World) {
		nas := filepath.Join(w.dir, "nas")
		w.Must(os.Mkdir(nas, 0o755))
		all := []*Machine{w.Add(auto), w.Add(auto), w.Add(auto)}
		for _, m := range all {
			w.Must(os.Symlink(nas, m.Path("/nas")))
			m.PowerOn()
		}
		w.AwaitJoined(all...)
		script(w, all, func() []string {
			files, _ := filepath.Glob(nas + "/*")
			return files
		})
	})
}

// backupsWithin counts those that the servers write in that time.
func backupsWithin(w *World, d time.Duration) (n int) {
	written := func() (sum int) {
		for _, m := range w.Machines() {
			sum += count(w, m, "wrote a backup")
		}
		return sum
	}
	before := written()
	w.Sleep(d)
	return written() - before
}

func TestWrongClocksKeepThePaceOfBackups(t *testing.T) {
	withBackups(t, func(w *World, all []*Machine, files func() []string) {
		all[0].SetClock(RTC, 72*time.Hour)
		all[1].SetClock(RTC, 3*time.Hour)
		for _, m := range all {
			m.RestartProgram()
			w.Sleep(2 * time.Minute)
		}
		n := backupsWithin(w, 45*time.Minute)
		expect(w, n == 4 || n == 5, "45 minutes bring 4 or 5 backups, not %d", n)
		expect(w, len(files()) == 3, "three are kept, not %v", files())
	})
}

func TestAnotherServerTakesOverABackup(t *testing.T) {
	withBackups(t, func(w *World, all []*Machine, files func() []string) {
		w.Sleep(3 * time.Minute)
		writer := func() *Machine {
			name := record[struct{ Writer string }](all[0].K3s.Cluster(), "prole-backups").Writer
			return all[slices.IndexFunc(all, func(m *Machine) bool { return m.Name == name })]
		}
		w.Logf("only one server has the share")
		lucky := all[(slices.Index(all, writer())+1)%3]
		for _, m := range all {
			if m != lucky {
				w.Must(os.Rename(m.Path("/nas"), m.Path("/away")))
			}
		}
		expect(w, backupsWithin(w, 2*time.Hour) > 0, "%s gets its turn", lucky)
		for _, m := range all {
			if m != lucky {
				expect(w, !exists(m.Path("/nas")), "nothing is on the boot disk of %s", m)
				w.Must(os.Rename(m.Path("/away"), m.Path("/nas")))
			}
		}

		w.Logf("the power of the writer fails in the midst of one")
		w.Sleep(20 * time.Minute)
		each(all, func(m *Machine) { m.CutAtWrite(3, time.Hour) })
		w.Await("a server is cut off", time.Hour, func() error {
			if slices.ContainsFunc(all, func(m *Machine) bool { return !m.On() }) {
				return nil
			}
			return os.ErrNotExist
		})
		each(all, func(m *Machine) { m.CutAtWrite(0, 0) })
		expect(w, backupsWithin(w, 12*time.Minute) > 0, "another writes")
		expect(w, len(files()) == 3, "only three whole files are left, not %v", files())
	})
}

func TestTheFirstBackupAfterARestoreDeletesNone(t *testing.T) {
	withBackups(t, func(w *World, all []*Machine, files func() []string) {
		saved, err := w.Owner.Backup()
		w.Must(err)
		w.Sleep(35 * time.Minute)
		oldest := files()[0]
		w.Must(w.Owner.Restore(saved, all[0]))
		w.Sleep(5 * time.Minute)
		expect(w, len(files()) == 4 && files()[0] == oldest, "one is added to those before, not %v", files())
	})
}
