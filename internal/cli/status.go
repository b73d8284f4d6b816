package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/operator"
)

// statusReport is the output of status --json.
type statusReport struct {
	Machines []discovery.Status `json:"machines"`
}

func statusCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "status",
		Short:   "Show every machine of this cluster that answers, and why any is blocked",
		Example: "  prole-image status --watch",
		Args:    takes(),
	}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	watch := cmd.Flags().Bool("watch", false, "print again whenever something changes, until Ctrl-C")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, _ []string) error {
		var shown []discovery.Status
		for {
			machines, err := op.Status(ctx)
			if *watch && ctx.Err() != nil {
				return nil //nolint:nilerr // Ctrl-C is how a watch ends
			}
			if err != nil && (!*watch || !errors.Is(err, operator.ErrNobody)) {
				return err
			}
			if !reflect.DeepEqual(machines, shown) {
				if *asJSON {
					err = printJSON(ui.stdout, statusReport{machines})
				} else {
					err = ui.printStatus(machines, shown != nil)
				}
				if err != nil || !*watch {
					return err
				}
				shown = machines
			}
			select {
			case <-ctx.Done():
			case <-time.After(time.Second):
			}
		}
	})
}

func (u *ui) printStatus(machines []discovery.Status, again bool) error {
	if again {
		fmt.Fprintln(u.stdout)
	}
	cell := func(s string) string { return discovery.Printable(cmp.Or(s, "-")) }
	table := u.table()
	fmt.Fprintln(table, "NAME\tROLE\tADDRESS\tK3S\tDATA\tSTATE")
	for _, m := range machines {
		state := string(m.State)
		if m.Step != "" {
			state += ": " + m.Step
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\n", cell(m.Name), cell(string(m.Role)), cell(m.Address), cell(m.K3sVersion), cell(m.Data()), cell(state))
	}
	if err := table.Flush(); err != nil {
		return err
	}
	for _, m := range machines {
		for _, p := range m.Problems() {
			fmt.Fprintf(u.stdout, "\n%s: %s\n  %s\n  Next: %s\n", cell(m.Name), cell(string(p.Code)), cell(p.Message), cell(p.Next))
		}
	}
	return nil
}
