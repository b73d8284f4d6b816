package cli

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/operator"
)

func recoverCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "recover NODE",
		Long: `Bring the cluster back from a server's own disk, when etcd has no quorum.

It is for when most servers are dead, or all have new addresses, and needs no
backup. NODE becomes the only member of etcd, and the other machines follow by
themselves. Each server keeps etcd's files as they were, in
/var/lib/rancher/k3s/prole-set-aside.

It refuses while there is a quorum, or while another server has newer data.`,
		Example: "  prole-image recover pi1",
	}
	yes := cmd.Flags().BoolP("yes", "y", false, "recover without asking")
	timeout := cmd.Flags().Duration("timeout", 20*time.Minute, "how long the server may take to come up")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		r, err := op.PlanRecovery(ctx, args[0])
		if err != nil {
			return err
		}
		id := r.Target.Holder.ClusterID
		ui.tell(fmt.Sprintf("%s, at %s, will serve cluster %.12s with the data that it has.",
			r.Target.Holder.Name, r.Target.Addr.Addr(), id))
		if len(r.Servers) > 0 {
			ui.tell("These servers set their datastores aside, and join again: " + strings.Join(r.Servers, ", "))
		}
		if len(r.Unheard) > 0 {
			ui.warn("these may have newer data, which the cluster would lose: " + strings.Join(r.Unheard, ", "))
			ui.say("If they are only off or out of reach, bring them back first.")
		}
		if err := ui.consent(ctx, *yes, "Recover it?"); err != nil {
			return err
		}
		if err := op.Recover(ctx, r); err != nil {
			return fmt.Errorf("recover from %s: %w", args[0], err)
		}
		ui.say("The server is copying etcd's files, and resets the copy")
		if err := op.AwaitRecovered(ctx, r, *timeout); err != nil {
			return fmt.Errorf("%s is not up: %w", args[0], err)
		}
		fmt.Fprintf(ui.stdout, "Cluster %.12s is recovered.\n", id)
		ui.next("run `prole-image kubeconfig`, and follow the others with `prole-image status --watch`")
		return nil
	})
}
