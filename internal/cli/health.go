package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func healthCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "health",
		Long: `Check the cluster and every machine, and print only what is wrong.

It covers power, heat, disks, crashes, clocks, certificates, versions, the
quorum and backups. What cannot be read is shown as unknown. The exit status
is 1 if anything is wrong or cannot be read.

The nodes keep the same findings in their Node's conditions and Events.`,
		Example: `  prole-image health
  prole-image health --json`,
	}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, _ []string) error {
		report, err := op.Health(ctx)
		if err != nil {
			return err
		}
		return ui.printHealth(report, *asJSON)
	})
}

// printHealth fails unless the report is healthy. Only findings go to stdout.
func (u *ui) printHealth(r operator.HealthReport, asJSON bool) (err error) {
	var rows []statusRow
	unknown := 0
	for _, f := range r.Findings {
		if f.Unknown {
			f.Code += " is unknown"
			unknown++
		}
		rows = append(rows, statusRow{name: cmp.Or(f.Node, "the cluster"), problems: []protocol.Problem{f.Problem}})
	}
	switch {
	case asJSON:
		err = printJSON(u.stdout, r)
	case len(rows) > 0:
		_, err = fmt.Fprintln(u.stdout, strings.Join(u.statusLayout().problems(rows)[1:], "\n"))
	}
	if r.Healthy && !asJSON {
		u.say("Nothing is wrong. %s", healthFacts(r))
	}
	if err != nil || r.Healthy {
		return err
	}
	return fmt.Errorf("not healthy: %d wrong, %d unknown", len(rows)-unknown, unknown)
}

func healthFacts(r operator.HealthReport) string {
	facts := fmt.Sprintf("Machines checked: %d.", r.Machines)
	if r.FailuresLeft == nil {
		return facts
	}
	backup := "none recorded"
	if !r.LastBackup.IsZero() {
		backup = r.LastBackup.Local().Format("2 Jan 2006 at 15:04")
	}
	return fmt.Sprintf("%s Servers that may fail: %d. Last backup: %s.", facts, *r.FailuresLeft, backup)
}
