//go:build linux

package sim

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
)

var (
	histories  = flag.Uint64("sim.histories", 200, "how many histories to run")
	first      = flag.Uint64("sim.from", 1, "the seed of the first history")
	only       = flag.Uint64("sim.seed", 0, "run only the history of this seed")
	candidates = flag.Int("sim.crowd", 20, "how many machines the largest election has")
)

func TestMain(m *testing.M) {
	debug.SetGCPercent(1000) // the heap is small, and collecting it took a fifth of the time
	os.Exit(m.Run())
}

// situations are what the histories must have come upon, beside every step and fault, to have shown anything.
var situations = []string{
	"the power is cut at a write", "a power cut tears k3s's files", "a write to a read-only boot disk fails",
	"a request is lost", "an answer is lost", "an answer of the API is lost", "an answer to mDNS is lost",
	"a machine waits for its disk",
}

func TestHistories(t *testing.T) {
	from, count := *first, *histories
	if *only != 0 {
		from, count = *only, 1
	}
	var mu sync.Mutex
	effects, ran := map[string]int{}, 0
	t.Run("seed", func(t *testing.T) {
		for seed := from; seed < from+count; seed++ {
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				t.Parallel()
				got := History(t, seed)
				mu.Lock()
				defer mu.Unlock()
				ran++
				for name, n := range got {
					effects[name] += n
				}
			})
		}
	})
	for _, name := range slices.Sorted(maps.Keys(effects)) {
		t.Logf("%6d  %s", effects[name], name)
	}
	wanted := slices.Clone(situations)
	for _, s := range steps {
		wanted = append(wanted, s.name)
	}
	for _, f := range faults {
		wanted = append(wanted, f.name)
	}
	for _, name := range wanted {
		if effects[name] == 0 && ran >= 200 {
			t.Errorf("no history has had %q", name)
		}
	}
}
