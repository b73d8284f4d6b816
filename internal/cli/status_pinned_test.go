package cli

import (
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestAWaitSaysOnceThatAnotherClusterDoesNotCount(t *testing.T) {
	var stderr strings.Builder
	view := newStatusView(&ui{stderr: &stderr}, statusOptions{wait: 2})
	var other operator.Entry
	other.Warnings = []protocol.Problem{{Code: reason.NotPinned}}
	for range 2 {
		if err := view.show(operator.Report{Machines: []operator.Entry{other, other}}); err != nil {
			t.Fatal(err)
		}
	}
	if strings.Count(stderr.String(), "is of another cluster") != 1 {
		t.Errorf("it says %q", stderr.String())
	}
}
