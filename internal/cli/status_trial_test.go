package cli

import (
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// A node is so after an apply that was killed before it confirmed the change.
func TestStatusShowsAChangeOnTrial(t *testing.T) {
	status := protocol.Status{Name: "pi", State: protocol.StateJoined, Trial: &protocol.Trial{Number: 7, Healthy: true}}
	text := strings.Join(statusLayout{}.lines(operator.Report{Machines: []operator.Entry{{Status: status}}}), "\n")
	for _, want := range []string{"joined, on trial", "pi: change-on-trial", "revision 7"} {
		if !strings.Contains(text, want) {
			t.Errorf("it lacks %q:\n%s", want, text)
		}
	}
}
