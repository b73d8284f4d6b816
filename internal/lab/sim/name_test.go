//go:build linux

package sim

import (
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestATwinThatIsBlockedKeepsNoSlotFromOthers(t *testing.T) {
	t.Parallel()
	Run(t, Setup{Config: Config{Servers: 3}}, func(w *World) {
		all := w.Start(auto, auto, auto)
		twin := w.AddTwin(all[0], auto)
		twin.PowerOn()
		for _, m := range all {
			w.Await(m.label+" has joined", 4*time.Minute, m.Joined)
		}
		w.AwaitBlocked(twin, reason.NameTaken)
	})
}
