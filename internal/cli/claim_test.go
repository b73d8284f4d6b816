package cli

import (
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestAWaitSaysWhenOnlyClaimsAreMissing(t *testing.T) {
	report := func(codes ...reason.Code) (r operator.Report) {
		for _, code := range codes {
			problem := protocol.NewProblem(code.Errorf("It has Setup.exe."))
			r.Machines = append(r.Machines, operator.Entry{Status: protocol.Status{Name: "pi", Reason: &problem}})
		}
		return r
	}
	var said strings.Builder
	view := newStatusView(&ui{stderr: &said}, statusOptions{wait: 2})
	for i, round := range []struct {
		report operator.Report
		hints  int
	}{
		{report(reason.DataDiskChoice), 0},
		{report(reason.DataDiskChoice, reason.DataDiskSettling), 0},
		{report(reason.DataDiskChoice, reason.DataDiskMissing), 0},
		{report(reason.DataDiskChoice, reason.NoServer), 1},
		{report(reason.DataDiskChoice, reason.NoServer), 1},
		{report(reason.DataDiskChoice, reason.DataDiskForeign), 2},
	} {
		if err := view.show(round.report); err != nil || strings.Count(said.String(), "claim --all") != round.hints {
			t.Fatalf("after round %d (%v) it has said:\n%s", i, err, &said)
		}
	}
	if !strings.Contains(said.String(), "Setup.exe") {
		t.Errorf("it has not said what would be erased:\n%s", &said)
	}
}
