package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func upgradeCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "upgrade VERSION",
		Long: `Move every node to a newer k3s, servers first.

Rancher's system-upgrade-controller does the work, and is installed if the cluster
has none. The nodes must be able to pull its images. Ctrl-C only stops the watching.`,
		Example: "  prole-image upgrade v1.36.4+k3s1",
	}
	yes := cmd.Flags().BoolP("yes", "y", false, "upgrade without asking")
	how := rollingFlags(cmd, ui, 15*time.Minute, "fail when no node has moved for this long")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		version, err := k3srelease.ParseVersion(args[0])
		if err != nil {
			return hint.Usage(err)
		}
		server, err := op.Server(ctx)
		if err != nil {
			return err
		}
		if !how.Force {
			if err := op.MayUpgrade(ctx, server.Holder.ClusterID, version.String()); err != nil {
				return err
			}
		}
		dryRun := protocol.Upgrade{Version: version.String(), DryRun: true}
		plan, err := protocol.StartUpgrade.Call(ctx, op.Credential, server, dryRun)
		if err != nil {
			return err
		}
		ui.say("Every node of cluster %.12s will move to %s, from which there is no way back.", server.Holder.ClusterID,
			version)
		if plan.Installs != "" {
			ui.say("%s will be installed in the namespace %s, with the rights of cluster-admin.",
				plan.Installs, plan.Namespace)
		}
		if err := ui.consent(ctx, *yes, "Upgrade it?"); err != nil {
			return err
		}
		pin := func() {
			if pinned, err := op.PinK3s(version); err != nil {
				ui.warn(fmt.Sprintf("%v; set k3s.version to %s, for later builds", err, version))
			} else if pinned {
				ui.say("%s now pins k3s %s, for later builds.", lock.FileName, version)
			}
		}
		if err := op.Upgrade(ctx, server, version.String(), *how, pin); err != nil {
			return err
		}
		fmt.Fprintf(ui.stdout, "Every node runs %s.\n", version)
		ui.pin(op, server.Holder.ClusterID)
		return nil
	})
}
