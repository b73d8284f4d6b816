package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/operator"
)

func tokenCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "rotate",
		Long: `Change k3s's server token, on one server after another.

Agents never had it. Backups hold the token of their own time, but a snapshot
that k3s has taken before needs the old one.`,
		Example: "  prole-image token rotate",
	}
	yes := cmd.Flags().BoolP("yes", "y", false, "rotate it without asking")
	how := rollingFlags(cmd, ui, 15*time.Minute, "how long each server may take to return")
	operates(cmd, func(ctx context.Context, op *operator.Operator, _ []string) error {
		ui.say("This restarts k3s on each server in turn. Snapshots from before cannot be restored with the new token.")
		if err := ui.consent(ctx, *yes, "Rotate it?"); err != nil {
			return err
		}
		missed, err := op.RotateToken(ctx, *how)
		if err != nil {
			return err
		}
		fmt.Fprintln(ui.stdout, "The server token is rotated.")
		ui.warnOfMissed(missed)
		ui.next("take a new backup with `prole-image backup FILE`")
		return nil
	})
	return group("token", "Change k3s's server token", cmd)
}
