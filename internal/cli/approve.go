package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// approveTimeout covers the removal of a dead etcd member.
const approveTimeout = 5 * time.Minute

func approveCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "approve NODE",
		Short:   "Let a waiting machine join, in place of any dead node of its name",
		Example: "  prole-image approve prole-1a2b3c4d",
	}
	yes := cmd.Flags().BoolP("yes", "y", false, "approve without asking")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		server, err := op.Server(ctx)
		if err != nil {
			return err
		}
		applicant, err := protocol.GetApproval.Call(ctx, op.Credential, server, protocol.Applicant{Name: args[0]})
		if err != nil {
			return hint.With(err, "see which machines wait with `prole-image status`")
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
		if _, err := protocol.Approve.CallWithin(ctx, approveTimeout, op.Credential, server, applicant); err != nil {
			return fmt.Errorf("approve %s: %w", args[0], err)
		}
		fmt.Fprintf(ui.stdout, "%s is approved.\n", args[0])
		ui.pin(op, server.Holder.ClusterID)
		ui.next("it joins by itself; follow it with `prole-image status --watch`")
		return nil
	})
}
