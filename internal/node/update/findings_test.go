//go:build linux

package update

import (
	"io"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/node/service"
)

func TestOnlyListsThatCannotBeReadCountAgainstHealth(t *testing.T) {
	u := New(&service.K3s{Host: nodetest.At(t, t.TempDir()).Host}, nil)
	now := u.Host.Now()
	for name, p := range map[string]pending{
		"none":       {changed: now},
		"old":        {changed: now, lists: now.Add(-staleAfter - time.Hour)},
		"unreadable": {changed: now, lists: now, err: io.ErrUnexpectedEOF},
	} {
		u.pending = p
		if found := u.Findings(); len(found) != 1 || !found[0].Unknown || found[0].Counts() != (p.err != nil) {
			t.Errorf("%s: found %+v", name, found)
		}
	}
}
