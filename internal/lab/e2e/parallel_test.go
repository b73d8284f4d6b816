//go:build linux

package e2e

import (
	"flag"
	"os"
	"runtime"
	"slices"
	"testing"

	"golang.org/x/sync/semaphore"
)

// scenesPerCore is how many scenarios without a VM share a core. They mostly wait.
const scenesPerCore = 4

var cores = semaphore.NewWeighted(int64(scenesPerCore * runtime.GOMAXPROCS(0)))

// longest start first, so that none of them is left to run by itself at the end.
var longest = []string{
	"TestDay2ApplyUpgradesTheFirstRelease",
	"TestDay2ApplyReachesEveryNode",
	"TestLifecycleRemovesServers",
	"TestDay2TheftsEndWithTheirRemedies",
	"TestUpkeepRecoversFromTheLastServer",
}

func TestMain(m *testing.M) {
	// cores sets the limit, unless -parallel sets a lower one.
	if err := flag.Set("test.parallel", "1000"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// parallel runs t beside other scenarios, once so many shares of the cores are free.
func parallel(t *testing.T, shares int64) {
	// No parallel test goes on until all have called t.Parallel, so what is taken before that is taken first.
	early := slices.Contains(longest, t.Name()) && cores.TryAcquire(shares)
	t.Parallel()
	if !early {
		if err := cores.Acquire(t.Context(), shares); err != nil {
			t.Fatal(err)
		}
	}
	t.Cleanup(func() { cores.Release(shares) })
}
