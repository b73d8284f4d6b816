package cli

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/operator"
)

const beforeUnplugging = "give it half a minute to unmount its disks before you cut the power"

func shutdownCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "shutdown NODE|--all",
		Long: `Power off a node after a drain, or the whole cluster with its pods in place.

With --all a server cordons every node, takes a snapshot, gives each pod its
grace period where it runs, and powers off agents and then servers. Once begun
it cannot be called off, and finishes without this computer.
At power-on, in any order, the nodes return by themselves.`,
		Example: `  prole-image shutdown pi2
  prole-image shutdown --all`,
	}
	how := rollingFlags(cmd, ui, 15*time.Minute, "how long a NODE waits for a server that restarts by itself")
	cmd.Flag("force").Usage = "go on even if etcd loses its quorum, or a server has the lock on stops"
	all := cmd.Flags().Bool("all", false, "power off every node")
	yes := cmd.Flags().BoolP("yes", "y", false, "power off without asking")
	cmd.Args = nodeOrAll(all)
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		if *all {
			return shutDownCluster(ctx, ui, op, *how, *yes)
		}
		p, err := op.PlanPowerOff(ctx, args[0], *how)
		if err != nil {
			return err
		}
		ui.tell(fmt.Sprintf("%s, at %s, will be drained and powered off. No command can power it on again.",
			p.Hello.Name, p.Addr.Addr()))
		if err := ui.consent(ctx, *yes, "Power it off?"); err != nil {
			return err
		}
		warnings, err := op.PowerOff(ctx, p, *how)
		if err != nil {
			return err
		}
		ui.warn(warnings...)
		fmt.Fprintf(ui.stdout, "%s has stopped its pods, and powers off.\n", p.Hello.Name)
		ui.next(beforeUnplugging)
		return nil
	})
}

func shutDownCluster(ctx context.Context, ui *ui, op *operator.Operator, how operator.Rolling, yes bool) error {
	s, err := op.PlanShutdown(ctx, how)
	if err != nil {
		return err
	}
	var names []string
	for _, p := range s.Machines {
		names = append(names, p.Hello.Name)
	}
	ui.tell(fmt.Sprintf("Cluster %.12s will be powered off: %s. No command can power it on again.",
		s.Leader.Holder.ClusterID, strings.Join(names, ", ")))
	if len(s.Silent) > 0 {
		ui.warn("these members do not answer, and may stay on: " + strings.Join(s.Silent, ", "))
	}
	if err := ui.consent(ctx, yes, "Power it off?"); err != nil {
		return err
	}
	ui.tell(s.Leader.Holder.Name + " leads the shutdown, which goes on even if this command is ended.")
	if err := op.ShutDown(ctx, s, how, ui.stderr); err != nil {
		return err
	}
	fmt.Fprintln(ui.stdout, "Every node that answers has stopped its pods, and powers off.")
	ui.next(beforeUnplugging)
	return nil
}
