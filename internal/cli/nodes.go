package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func approveCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "approve NODE",
		Short:   "Let a waiting machine join, in place of any dead node of its name",
		Example: "  prole-image approve prole-1a2b3c4d",
	}
	yes := cmd.Flags().BoolP("yes", "y", false, "approve without asking")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		applicant, err := op.PlanApproval(ctx, args[0], ui.tell)
		if err != nil {
			return err
		}
		ui.say("%s asks to join in the role %s, with the key %.16s.", args[0], applicant.Role, applicant.Key)
		ui.say("The machine's console shows its key.")
		if applicant.Slot {
			ui.say("A server slot is there for it, and with that the server token.")
		}
		if applicant.Replaces {
			ui.warn("the Node that has this name now will be deleted")
		}
		if applicant.NewKey {
			ui.warn("whoever has the earlier data disk of this name can act as the new Node, " +
				"and read its pods' Secrets. If that disk may be stolen, do not approve: " +
				"give this machine another name under nodes, and a new image")
		}
		if err := ui.consent(ctx, *yes, "Approve it?"); err != nil {
			return err
		}
		if err := op.Approve(ctx, applicant); err != nil {
			return err
		}
		fmt.Fprintf(ui.stdout, "%s is approved.\n", args[0])
		ui.pin(op, applicant.Server.Holder.ClusterID)
		ui.next("it joins by itself; follow it with `prole-image status --watch`")
		return nil
	})
}

func rebootCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reboot NODE|--all",
		Short: "Drain and reboot a node, or every node in turn, and wait for its return",
		Example: `  prole-image reboot pi2
  prole-image reboot --all`,
	}
	how := rollingFlags(cmd, ui, 15*time.Minute, "how long each machine may take to drain and return")
	all := cmd.Flags().Bool("all", false, "reboot every member, servers first, one at a time")
	cmd.Args = nodeOrAll(all)
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) (err error) {
		what := "Every node"
		if *all {
			err = op.RebootAll(ctx, *how)
		} else {
			what, err = args[0], op.Reboot(ctx, args[0], *how)
		}
		if err == nil {
			fmt.Fprintf(ui.stdout, "%s has rebooted.\n", what)
		}
		return err
	})
}

func nodeOrAll(all *bool) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if *all && len(args) == 0 || !*all && len(args) == 1 {
			return nil
		}
		return errors.New(cmd.Name() + " needs either one NODE or --all")
	}
}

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
