package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/operator"
)

func updateCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "update [NODE]",
		Long: `Update the OS packages of every node in turn, or of one.

A node is drained and rebooted only if its updates need that. One with too little room,
or no way to its mirror, is left unchanged. The command stops at a node that is not
healthy afterwards. For k3s itself, see upgrade.`,
		Example: `  prole-image update --dry-run
  prole-image update
  prole-image update pi2`,
	}
	how := rollingFlags(cmd, ui, 15*time.Minute, "how long each machine may take to drain and return")
	dryRun := cmd.Flags().Bool("dry-run", false, "only fetch the lists of packages, and show what would be installed")
	cmd.Args = func(_ *cobra.Command, args []string) error {
		// An unset variable in a script must not stand for every node.
		if len(args) > 1 || len(args) == 1 && args[0] == "" {
			return errors.New("update takes one NODE, or none for all")
		}
		return nil
	}
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		return op.Update(ctx, strings.Join(args, ""), *dryRun, *how, func(n operator.NodeUpdate) {
			fmt.Fprintln(ui.stdout, text.Printable(n.Name+": "+describeUpdate(n, *dryRun)))
			if next := hint.Next(n.Err); next != "" {
				ui.next("%s", text.Printable(next))
			}
			if n.Err != nil {
				return
			}
			table := ui.table()
			for _, p := range n.Packages {
				fmt.Fprintf(table, "  %s\t%s\t%s\n", p.Name, cmp.Or(p.From, "(new)"), p.To)
			}
			_ = table.Flush() // as for any other line
		})
	})
}

func describeUpdate(n operator.NodeUpdate, dryRun bool) string {
	packages := fmt.Sprint(len(n.Packages), " packages")
	if len(n.Packages) == 1 {
		packages = "1 package"
	}
	did, rebooted := "updated "+packages, ", and rebooted as "
	if dryRun {
		did, rebooted = "would update "+packages, ", and reboot as "
	}
	if n.Unfinished {
		did += ", finish an earlier install"
	}
	switch {
	case n.Err != nil:
		return "left unchanged: " + n.Err.Error()
	case !n.Needed():
		return "up to date"
	case n.Reboot != "":
		return did + rebooted + n.Reboot
	}
	return did
}
