//go:build linux

package sim

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// crowd is joined for a cluster of three servers and many agents.
func crowd(t *testing.T, agents int, script func(*World, []*Machine)) {
	t.Parallel()
	Run(t, Setup{Config: Config{Servers: 3, Agents: agents}}, func(w *World) {
		all := w.Start(slices.Concat([]config.Role{auto, auto, auto}, slices.Repeat([]config.Role{agent}, agents))...)
		w.AwaitJoined(all...)
		script(w, all)
		w.Settle()
	})
}

// applied runs apply, and returns how long that took, and the nodes that it changed, with a space after each batch.
func applied(w *World, op *Laptop, edit func(*Config)) (took time.Duration, batches string) {
	began, from := time.Now(), len(w.Trace())
	w.Must(op.Apply(edit))
	return time.Since(began), batchesSince(w, from)
}

func batchesSince(w *World, from int) string {
	var (
		batches []string
		batch   []string
		open    int
	)
	for _, line := range w.Trace()[from:] {
		if _, name, found := strings.Cut(line, " Changing "); found {
			batch, open = append(batch, name), open+1
		} else if strings.Contains(line, " is healthy with it ") {
			if open--; open == 0 {
				batches, batch = append(batches, strings.Join(slices.Sorted(slices.Values(batch)), "")), nil
			}
		}
	}
	return strings.TrimSpace(strings.Join(append(batches, strings.Join(slices.Sorted(slices.Values(batch)), "")), " "))
}

func TestBatchesTakeAThirdOfTheTime(t *testing.T) {
	crowd(t, 20, func(w *World, _ []*Machine) {
		singly := *w.Owner
		singly.maxUnavailable = 1
		peer, order := applied(w, &singly, func(c *Config) { c.Setting++ })
		expect(w, order == strings.Join(names[:23], " "), "one node changes at a time, not %s", order)
		ours, order := applied(w, w.Owner, func(c *Config) { c.Setting++ })
		expect(w, order == "a b c d efghijklmn opqrstuvw", "servers and one agent go first, not %s", order)
		t.Logf("a restart of k3s on 3 servers and 20 agents, in simulated time: %v in batches, %v singly, ratio %.2f",
			ours.Round(time.Second), peer.Round(time.Second), ours.Seconds()/peer.Seconds())
		expect(w, ours <= peer/3, "batches take a third of %v, not %v", peer, ours)
	})
}

func TestEachKindOfChangeIsTriedOnOneAgent(t *testing.T) {
	crowd(t, 6, func(w *World, _ []*Machine) {
		_, order := applied(w, w.Owner, func(c *Config) { c.Setting, c.OwnSetting = 1, "max-pods=50" })
		expect(w, order == "a b c d g efh i", "g goes alone with its own setting, not in %s", order)

		from := len(w.Trace())
		err := w.Owner.Apply(func(c *Config) { c.Setting, c.OwnSetting = 2, badSetting })
		refused(w, err, "stopped at g, after 4 of 9: it has undone the change")
		order = batchesSince(w, from)
		expect(w, order == "a b c d g", "the run ends at g, not with %s", order)
		w.Must(w.Owner.Apply(func(c *Config) { c.OwnSetting = "" }))
	})
}

func TestAFailureInABatchEndsTheRunAfterIt(t *testing.T) {
	crowd(t, 6, func(w *World, all []*Machine) {
		from, f := len(w.Trace()), all[5]
		wait := w.Go(func() error { return w.Owner.Apply(func(c *Config) { c.Setting++ }) })
		w.Await("f tries the change", awaitLimit, func() error { return logged(w, f, "trying a change") })
		w.Partition(f)
		refused(w, wait(), "stopped at f, after 6 of 9")
		order := batchesSince(w, from)
		expect(w, order == "a b c d efg", "no further batch begins, but the order is %s", order)
		w.Partition()
		awaitWarning(w, f, reason.ChangeUndone)
		w.Must(w.Owner.Apply(func(*Config) {}))
	})
}

func TestRebootsTakeAQuarterOfTheAgentsWithinTheBudgets(t *testing.T) {
	crowd(t, 8, func(w *World, all []*Machine) {
		cluster := all[0].K3s.Cluster()
		cluster.AddBudget(1)
		cluster.AddPod("one", "g", time.Second, true)
		cluster.AddPod("two", "h", time.Second, true)
		_, order := applied(w, w.Owner, func(c *Config) { c.KernelArg++ })
		expect(w, order == "a b c d ef g hi jk", "g and h do not reboot together, as in %s", order)
	})
}

func TestOnlyAChangeThatTouchesWhatRunsIsWatched(t *testing.T) {
	joined(t, 1, 1, func(w *World, all []*Machine) {
		const watch = 15 * time.Second
		starts := count(w, all[1], "joined as")
		took, _ := applied(w, w.Owner, func(c *Config) { c.File++ })
		expect(w, took < watch/2 && string(all[1].ReadFile(extraFile)) == "1", "a file is there, after %v", took)
		expect(w, count(w, all[1], "joined as") == starts, "the node's program runs on")
		took, _ = applied(w, w.Owner, func(c *Config) { c.Approve = true })
		expect(w, took < 2*watch, "a setting of the node's program is not watched, but took %v", took)
		expect(w, count(w, all[1], "joined as") == starts+1, "the node's program has started again")
		took, _ = applied(w, w.Owner, func(c *Config) { c.Drain++ })
		expect(w, took > 2*watch, "a setting that changes a unit is watched on both nodes, but took %v", took)
		took, _ = applied(w, w.Owner, func(c *Config) { c.Live = true })
		expect(w, took > 2*watch, "a file that acts by itself is watched on both nodes, but took %v", took)
	})
}

func TestAQuietChangeThatIsNotConfirmedIsUndone(t *testing.T) {
	joined(t, 1, 0, func(w *World, all []*Machine) {
		m := all[0]
		wait := w.Go(func() error { return w.Owner.Apply(func(c *Config) { c.File++ }) })
		for logged(w, m, "trying a change") != nil {
			time.Sleep(time.Millisecond / 2)
		}
		w.Partition(m)
		refused(w, wait(), "stopped at a")
		expect(w, string(m.ReadFile(extraFile)) == "0", "the old file is back")
		w.Partition()
		awaitWarning(w, m, reason.ChangeUndone)
		w.Must(w.Owner.Apply(func(*Config) {}))
	})
}
