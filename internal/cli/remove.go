package cli

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func removeCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "remove NODE",
		Long: `Take a node out of the cluster, alive or dead.

The machine keeps its volumes, and does not join again until it is approved.
Nothing, not even --force, removes the last server or breaks etcd's quorum.`,
		Example: "  prole-image remove pi3",
	}
	yes := cmd.Flags().BoolP("yes", "y", false, "remove without asking")
	force := cmd.Flags().Bool("force", false, "go on if the drain fails, and strip finalizers that hold the Node")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		r, err := op.PlanRemoval(ctx, protocol.Removal{Name: args[0], Force: *force})
		if err != nil {
			return err
		}
		ui.tell(fmt.Sprintf("The %s %s will be removed from cluster %.12s.", r.Role, r.Name, r.Server.Holder.ClusterID))
		if r.Machine == nil {
			ui.say("It does not answer as a member, so it is not drained.")
		}
		if len(r.LoosePods) > 0 {
			ui.warn("these pods have no controller, and end with it: " + strings.Join(r.LoosePods, ", "))
		}
		if r.Role == config.RoleServer && r.Voters < 3 {
			ui.warn("until another server is approved, the cluster cannot lose one")
		}
		if err := ui.consent(ctx, *yes, "Remove it?"); err != nil {
			return err
		}
		if err := op.Remove(ctx, r, ui.tell); err != nil {
			return err
		}
		fmt.Fprintf(ui.stdout, "%s is removed.\n", r.Name)
		ui.pin(op, r.Server.Holder.ClusterID)
		if r.Role == config.RoleServer {
			ui.next("power on a machine to take its slot, and run `prole-image approve NODE`")
		}
		return nil
	})
}
