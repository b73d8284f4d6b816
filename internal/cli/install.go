package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func installCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "install NODE DISK",
		Long: `Erase a machine's internal disk, and move its system there from the stick or SD card.

It stays the same node. If DISK is its data disk, the data waits on the stick
meanwhile, and comes along. Afterwards it boots with or without the stick.`,
		Example: "  prole-image install prole-1a2b3c4d nvme0n1",
	}
	yes := cmd.Flags().BoolP("yes", "y", false, "erase without asking")
	how := rollingFlags(cmd, ui, time.Hour, "how long the copy may take, and then the reboot")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		machine, disk, err := chooseDisk(ctx, ui, op, protocol.ListTargets, args[0], args[1], "cannot take the system")
		if err != nil {
			return err
		}
		ui.say("The node is drained, and keeps its data. Its old boot disk will no longer start a system of its own.")
		if err := ui.consent(ctx, *yes, "Erase it, and install?"); err != nil {
			return err
		}
		if err := op.Install(ctx, machine, disk, *how); err != nil {
			return err
		}
		fmt.Fprintf(ui.stdout, "%s now runs from %s.\n", args[0], args[1])
		ui.next("take the stick out when you like. It still holds the node's secrets: erase it before you pass it on")
		return nil
	})
}
