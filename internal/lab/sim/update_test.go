//go:build linux

package sim

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/units"
)

// runsKernel fails unless each machine has booted it, with our arguments, and has booted so many times in all.
func runsKernel(release string, boots int, machines ...*Machine) (err error) {
	for _, m := range machines {
		has, args, booted := string(m.ReadFile(osRelease)), string(m.ReadFile("/proc/cmdline")), m.get().boots
		if has != release || booted != boots || !strings.Contains(args, "cgroup_enable=memory") {
			err = errors.Join(err, fmt.Errorf("%s runs %s with %q, in its boot %d", m, has, args, booted))
		}
	}
	return err
}

func (m *Machine) insideDpkg() error {
	if !m.has(dpkgJournal) || strings.Contains(string(m.ReadFile(bootDir+"/cmdline.txt")), "cgroup") {
		return errors.New("dpkg has not dropped our arguments")
	}
	return nil
}

func wantError(w *World, err error, text string) {
	if err == nil || !strings.Contains(err.Error(), text) {
		w.Failf("want an error with %q, and got %v", text, err)
	}
}

func TestUpdateRebootsOnlyWhereNeededAndStopsAtAFailure(t *testing.T) {
	joined(t, 3, 2, func(w *World, all []*Machine) {
		first, last := w.newestKernel(), all[4]
		w.Must(w.Owner.Update(""))
		w.Must(runsKernel(first, 1, all...))

		second := w.PublishKernel()
		w.Must(put(all[1].root, plan.Write(noMirror, nil, "")))
		wantError(w, w.Owner.Update(""), "b cannot be updated")
		w.Must(errors.Join(runsKernel(first, 1, all[1]), runsKernel(second, 2, all[0], all[2], all[3], last)))
		w.Must(errors.Join(os.Remove(all[1].root+noMirror), w.Owner.Update("b")))

		third := w.PublishKernel()
		w.Must(put(all[3].root, plan.Write(badScript, nil, "")))
		wantError(w, w.Owner.Update(""), "stopped at d, after 3 of 5: An update has failed")
		w.Must(errors.Join(runsKernel(third, 3, all[:3]...), runsKernel(second, 2, all[3:]...)))
		w.Must(errors.Join(os.Remove(all[3].root+badScript), w.Owner.Update(""), runsKernel(third, 3, all...)))
	})
}

func TestUpdateOutlivesTheOperatorTheProgramAndThePower(t *testing.T) {
	joined(t, 3, 0, func(w *World, all []*Machine) {
		a, done := all[0], make(chan error)
		release := w.PublishKernel()
		go func() { done <- w.Owner.Update("a") }()
		w.Await("a is inside dpkg", time.Hour, a.insideDpkg)
		a.PowerCut()
		a.PowerOn()
		w.Must(errors.Join(<-done, runsKernel(release, 3, a)))

		w.PublishKernel()
		ctx, hangUp := context.WithCancel(w.ctx)
		go func() { done <- w.Owner.Within(ctx).Update("a") }()
		w.Await("a is inside dpkg", time.Hour, a.insideDpkg)
		hangUp()
		<-done
		a.get().boot.restart(units.Firstboot)
		wantError(w, w.Second.Reboot(all[1]), "a has the lock for an update")
		w.Sleep(3 * time.Minute)
		w.Must(errors.Join(a.checkUpdated(), runsKernel(release, 3, a), w.Second.Reboot(all[1])))
	})
}

// The World begins on a Monday at noon.
func inWindow(t *testing.T, window string, servers int, script func(*World, []*Machine)) {
	t.Parallel()
	Run(t, Setup{Config: Config{Servers: servers, Window: window}, Stretch: true}, func(w *World) {
		all := w.Start(slices.Repeat([]config.Role{auto}, servers)...)
		w.AwaitJoined(all...)
		all = append(all, w.Start(agent, agent)...)
		w.AwaitJoined(all...)
		script(w, all)
		w.Settle()
	})
}

// oneAtATime waits, and fails if two machines are ever inside dpkg or down together.
func oneAtATime(w *World, until time.Duration, all []*Machine) {
	for time.Since(today) < until {
		busy := slices.DeleteFunc(slices.Clone(all), func(m *Machine) bool {
			return m.On() && !m.get().boot.shuttingDown.Load() && !m.has(dpkgJournal)
		})
		if len(busy) > 1 {
			w.Failf("%v are updated together", busy)
		}
		w.Sleep(10 * time.Second)
	}
}

func TestNodesUpdateInTurnInsideTheWindow(t *testing.T) {
	inWindow(t, "Mon 12:20-13:30", 3, func(w *World, all []*Machine) {
		release := w.PublishKernel()
		oneAtATime(w, 19*time.Minute, all)
		if slices.ContainsFunc(all, func(m *Machine) bool { return m.has(aptList) }) {
			w.Failf("apt has run before the window")
		}
		oneAtATime(w, 55*time.Minute, all)
		w.Must(runsKernel(release, 2, all...))
	})
}

func TestANodeThatIsNotBackHoldsTheOthersUp(t *testing.T) {
	inWindow(t, "12:10-14:00", 1, func(w *World, all []*Machine) {
		old, release, server := w.newestKernel(), w.PublishKernel(), all[0]
		w.Must(put(server.root, plan.Write(noMirror, nil, "")))
		// Await would come to look too seldom for the few seconds that a machine is off.
		dead := -1
		for began := time.Now(); dead < 0; dead = slices.IndexFunc(all, func(m *Machine) bool { return !m.On() }) {
			expect(w, time.Since(began) < time.Hour, "an agent reboots")
			w.Sleep(2 * time.Second)
		}
		all[dead].PowerCut()
		w.Must(os.Remove(server.root + noMirror))
		w.Sleep(30 * time.Minute)
		w.Must(runsKernel(old, 1, server, all[3-dead]))
		all[dead].PowerOn()
		w.Sleep(time.Minute)
		oneAtATime(w, 70*time.Minute, all)
		w.Must(runsKernel(release, 2, all...))
	})
}

func TestAWindowNeedsTheConfigAKeptClockAndItsZone(t *testing.T) {
	t.Parallel()
	Run(t, Setup{Config: Config{Servers: 1}, Stretch: true}, func(w *World) {
		m, release := w.Add(auto), w.PublishKernel()
		wantNothing := func(finding string) {
			w.AwaitJoined(m)
			w.Sleep(5 * time.Minute)
			var report operator.HealthReport
			w.Must(w.Owner.Do("health", func(ctx context.Context, op *operator.Operator) (err error) {
				report, err = op.Health(ctx)
				return err
			}))
			if m.has(aptList) || !strings.Contains(fmt.Sprint(report.Findings), finding) {
				w.Failf("apt has run, or health does not say %q: %v", finding, report.Findings)
			}
		}
		m.SetClock(NoClock, 0)
		m.PowerOn()
		wantNothing("")
		w.Must(w.Owner.Apply(func(c *Config) { c.Window, c.Zone = "Mon 21:00-22:00", "Asia/Tokyo" }))
		wantNothing("neither NTP nor an RTC")
		m.SetClock(NTP, 0)
		wantNothing("add tzdata")
		// A zone's file with one offset, of 9 hours.
		tokyo := "TZif" + strings.Repeat("\x00", 35) + "\x01\x00\x00\x00\x04\x00\x00\x7e\x90\x00\x00JST\x00"
		w.Must(put(m.root, plan.Write("/usr/share/zoneinfo/Asia/Tokyo", []byte(tokyo), "")))
		w.Await("it is updated", 30*time.Minute, func() error { return runsKernel(release, 2, m) })
	})
}
