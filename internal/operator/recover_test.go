package operator

import (
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func TestRecoverAsksForApplyOnTheFirstRelease(t *testing.T) {
	for _, serving := range []bool{true, false} {
		old := inspected{err: protocol.ErrUnknownCall}
		old.Hello.Serving = serving
		for _, all := range [][]inspected{{old}, {{}, old}} {
			if err := mayRecover(all); !strings.Contains(hint.Next(err), "run `prole-image apply` first") {
				t.Errorf("with serving %v and %d servers: %v", serving, len(all), err)
			}
		}
	}
}
