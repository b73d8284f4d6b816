package operator

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func TestACommandOutwaitsOnlyAServersOwnStop(t *testing.T) {
	for name, tc := range map[string]struct {
		passing bool
		lasts   time.Duration
		locked  bool
	}{
		"a server's own":       {true, time.Minute, true},
		"one that never ends":  {true, time.Hour, false},
		"any other is refused": {false, time.Minute, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			began, how := time.Now(), Rolling{Timeout: 10 * time.Minute, Tell: func(string) {}}
			locked, err := awaitLock(t.Context(), how, func() (bool, error) {
				answer := protocol.StopAnswer{Granted: time.Since(began) > tc.lasts, Passing: tc.passing}
				return answer.Granted, answer.Err()
			})
			if locked != tc.locked || locked != (err == nil) {
				t.Errorf("%s: locked is %t, with %v", name, locked, err)
			}
		})
	}
}
