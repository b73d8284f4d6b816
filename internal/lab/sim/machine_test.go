//go:build linux

package sim

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/lab/sim/fakek3s"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestAPulledDiskIsNoticedDuringAStalledDownload(t *testing.T) {
	t.Parallel()
	Run(t, Setup{Config: Config{Servers: 1, Download: true}}, func(w *World) {
		var stalled atomic.Int32
		w.Site = func(r *http.Request) (*http.Response, error) {
			stalled.Add(1)
			defer stalled.Add(-1)
			<-r.Context().Done()
			return nil, r.Context().Err()
		}
		m := w.Start(auto)[0]
		w.Sleep(30 * time.Second)
		expect(w, stalled.Load() == 1, "the download has stalled")
		m.SetDisk(Pulled)
		w.Sleep(5 * time.Second)
		report, err := w.Owner.Status()
		w.Must(err)
		text, err := json.Marshal(report)
		w.Must(err)
		expect(w, bytes.Contains(text, []byte(reason.DataDiskMissing)), "status tells of the disk, in %s", text)
	})
}

func TestAStuckLoopServesNoLongerAndIsRestarted(t *testing.T) {
	joined(t, 1, 0, func(w *World, all []*Machine) {
		m := all[0]
		m.Stick(time.Hour)
		w.Sleep(80 * time.Second)
		hello, err := m.Hello()
		expect(w, err == nil && !hello.Serving, "it answers, and does not serve")
		w.Sleep(watchdogAfter)
		w.Must(logged(w, m, "watchdog"))
		w.AwaitJoined(m)
		expect(w, count(w, m, "k3s: serves") == 1, "k3s has run on")
	})
}

func TestAServerWhoseAPIHangsServesNoLongerAndIsRestarted(t *testing.T) {
	for _, parts := range []fakek3s.Part{fakek3s.API, fakek3s.All} {
		t.Run(fmt.Sprint(parts), func(t *testing.T) {
			t.Parallel()
			// It is the only voter, but cannot know that of a k3s that has never answered this program.
			Run(t, Setup{Config: Config{Servers: 3}}, func(w *World) {
				m := w.Start(config.RoleInit)[0]
				w.AwaitJoined(m)
				m.HangK3s(parts)
				w.Sleep(30 * time.Second)
				hello, err := m.Hello()
				expect(w, err == nil && !hello.Serving, "it answers, and does not serve")
				m.RestartProgram()
				w.AwaitJoined(m)
			})
		})
	}
}

func TestAServerThatIsBlockedBeforeItsProbeServesNoLonger(t *testing.T) {
	joined(t, 1, 0, func(w *World, all []*Machine) {
		all[0].SetDisk(PulledCached)
		w.Sleep(12 * time.Second)
		hello, err := all[0].Hello()
		expect(w, err == nil && !hello.Serving, "it answers, and does not serve")
	})
}

func TestTheGuardKeepsK3sFromUnfitStorage(t *testing.T) {
	for _, disk := range []Disk{Pulled, PulledCached, OnSD} {
		t.Run(string(disk), func(t *testing.T) {
			joined(t, 1, 1, func(w *World, all []*Machine) {
				// With the node's loop held up, nothing else stands between systemd and k3s.
				each(all, func(m *Machine) { m.Stick(2 * time.Minute) })
				w.Sleep(10 * time.Second)
				each(all, func(m *Machine) { m.SetDisk(disk) })
				each(all, (*Machine).CrashK3s)
				w.Sleep(time.Minute)
				w.Must(errors.Join(logged(w, all[0], "guard: "), logged(w, all[1], "guard: ")))
				w.Sleep(2 * time.Minute)
				each(all, func(m *Machine) { m.SetDisk(Healthy) })
				w.AwaitJoined(all...)
			})
		})
	}
}

func TestAPulledDiskStopsK3sUntilItIsBack(t *testing.T) {
	joined(t, 1, 1, func(w *World, all []*Machine) {
		all[1].SetDisk(PulledCached)
		w.AwaitBlocked(all[1], reason.DataDiskMissing)
		expect(w, !all[1].K3s.Ready(), "k3s has been stopped")
		all[1].SetDisk(Healthy)
		w.AwaitJoined(all...)
	})
}

func TestDataGoesOnAnSDCardOnlyIfTheConfigAllowsIt(t *testing.T) {
	t.Parallel()
	for _, allowed := range []bool{false, true} {
		Run(t, Setup{Config: Config{Servers: 1, AllowSD: allowed}}, func(w *World) {
			m := w.Add(auto)
			m.SetDisk(OnSD)
			m.PowerOn()
			w.Settle()
			expect(w, (m.Joined() == nil) == allowed, "it has joined only if allowed")
		})
	}
}

func TestMembersRunOnReadOnlyBootDisks(t *testing.T) {
	joined(t, 1, 1, func(w *World, all []*Machine) {
		each(all, func(m *Machine) { m.SetBootDiskReadOnly(true) })
		w.Must(w.Owner.RebootAll())
		// Both stop k3s, and count on a later step to start it.
		_, err := w.Owner.Backup()
		w.Must(err)
		w.AwaitJoined(all...)
		w.Must(w.Owner.RotateToken())
		refused(w, w.Owner.Apply(func(c *Config) { c.File++ }), "read-only")
		w.AwaitJoined(all...)
	})
}

func TestAnIdleNodeWritesNothingToItsBootDisk(t *testing.T) {
	// written has the times of the real clock, which sees a write of any kind.
	written := func(m *Machine) map[string]time.Time {
		files := map[string]time.Time{}
		m.must(fs.WalkDir(os.DirFS(m.root), ".", func(name string, entry fs.DirEntry, err error) error {
			if err != nil || name == "run" || onDataDisk("/"+name) >= 0 {
				return cmp.Or(err, fs.SkipDir)
			}
			info, err := entry.Info()
			if err == nil {
				files[name] = info.ModTime()
			}
			return err
		}))
		return files
	}
	joined(t, 3, 1, func(w *World, all []*Machine) {
		blocked := w.Start(server)[0]
		w.AwaitBlocked(blocked, reason.NoSlot)
		w.Sleep(time.Minute)
		before := map[*Machine]map[string]time.Time{}
		each(w.Machines(), func(m *Machine) { before[m] = written(m) })
		w.Sleep(11 * time.Minute)
		for _, m := range w.Machines() {
			for name, at := range written(m) {
				expect(w, at.Equal(before[m][name]), "%s has left /%s alone", m, name)
			}
		}
	})
}

func TestARebootLiftsOnlyItsOwnCordon(t *testing.T) {
	joined(t, 1, 2, func(w *World, all []*Machine) {
		cluster := all[0].K3s.Cluster()
		cluster.ChangeNode("c", func(n *corev1.Node) { n.Spec.Unschedulable = true })
		cluster.AddPod("web", "b", 20*time.Second, false)
		each(all[1:], (*Machine).Reboot)
		w.Sleep(10 * time.Second)
		expect(w, cluster.Node("b").Spec.Unschedulable, "b is cordoned")
		w.Sleep(2 * time.Minute)
		expect(w, len(cluster.Pods()) == 0, "b was drained")
		expect(w, !cluster.Node("b").Spec.Unschedulable && cluster.Node("c").Spec.Unschedulable, "only c is cordoned")
		cluster.ChangeNode("c", func(n *corev1.Node) { n.Spec.Unschedulable = false })
	})
}

func TestAFailedInstallLeavesNoCordon(t *testing.T) {
	joined(t, 1, 1, func(w *World, all []*Machine) {
		all[1].FailInstall()
		refused(w, w.Owner.Install(all[1]), "input/output error")
		w.Must(logged(w, all[1], "cordoned"))
	})
}

func TestAMoveEndsWithNoCordonAndNoLock(t *testing.T) {
	joined(t, 3, 0, func(w *World, all []*Machine) {
		w.Must(w.Owner.Move(all[0]))
		w.Must(logged(w, all[0], "uncordoned"))
		all[1].FailInstall()
		refused(w, w.Owner.Move(all[1]), "input/output error")
	})
}

func TestABadChangeIsUndoneThoughItsOperatorHasGone(t *testing.T) {
	joined(t, 1, 1, func(w *World, all []*Machine) {
		refused(w, interrupted(w, 30*time.Second).ApplyBad(), "")
		s, err := all[0].Status()
		expect(w, err == nil && s.Trial != nil, "status shows the change on trial")
		awaitWarning(w, all[0], reason.ChangeUndone)
		w.AwaitJoined(all...)
	})
}

func TestOneWrongClockMovesNobodyAndStaysCorrected(t *testing.T) {
	joined(t, 3, 1, func(w *World, all []*Machine) {
		right := func() {
			for _, m := range all {
				expect(w, time.Since(m.Now()).Abs() < time.Minute, "%s has the right time, not %v", m, m.Now())
			}
		}
		for _, m := range all[2:] {
			m.PowerCut()
			m.SetClock(NoClock, 0)
			m.PowerOn()
		}
		w.Sleep(3 * time.Minute)
		all[0].PowerCut()
		all[0].SetClock(RTC, 3*365*24*time.Hour)
		all[0].PowerOn()
		w.Sleep(10 * time.Minute)
		all[0].PowerCut()
		all[0].SetClock(RTC, 0)
		all[0].PowerOn()
		w.Sleep(10 * time.Minute)
		right()
	})
}

func TestARestoreDoesNotTurnTheClockBack(t *testing.T) {
	joined(t, 1, 0, func(w *World, all []*Machine) {
		saved, err := w.Owner.Backup()
		w.Must(err)
		all[0].PowerCut()
		all[0].ReplaceDisk()
		w.Sleep(30 * 24 * time.Hour)
		all[0].PowerOn()
		w.AwaitBlocked(all[0], reason.NoServer)
		w.Must(w.Owner.Restore(saved, all[0]))
		expect(w, time.Since(all[0].Now()).Abs() < time.Minute, "the time is right, not %v", all[0].Now())
	})
}
