package cli

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/project/lock"
)

func foundCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "found NODE",
		Long: `Start an empty cluster on a machine, in place of one that is lost.

Every member of the old cluster, now or whenever it is next powered on, sets its
datastore and certificates aside and joins the new one. Volumes stay on the disks.

It is also how to start again from nothing: once prole.lock names a cluster, the
machines of a new image start no other by themselves.`,
		Example: "  prole-image found pi1",
	}
	yes := cmd.Flags().BoolP("yes", "y", false, "start it without asking")
	force := cmd.Flags().Bool("force", false, "go on though a blocked server may still have the datastore")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		if err := op.Project.NeedKey(); err != nil {
			return err
		}
		plan, err := op.PlanInit(ctx, args[0], *force)
		if err != nil {
			return err
		}
		ui.say("%s, at %s with the key %.16s, will start an empty cluster.",
			plan.Server.Hello.Name, plan.Server.Addr.Addr(), plan.Key)
		for _, id := range plan.Lost {
			ui.warn(fmt.Sprintf("cluster %.12s is given up for good, with its workloads and secrets", id))
		}
		if len(plan.Datastores) > 0 {
			ui.warn("the datastore may be intact on " + strings.Join(plan.Datastores, ", "))
		} else if len(plan.Lost) > 0 {
			ui.say("A server that is only off still has it: power that on instead. " +
				"A backup comes back with `prole-image restore`.")
		}
		if len(plan.Members) > 0 {
			ui.tell("These members answer, and will join the new one: " + strings.Join(plan.Members, ", "))
		}
		if err := ui.consent(ctx, *yes, "Start it?"); err != nil {
			return err
		}
		id, err := op.InitCluster(ctx, op.Project.Key, plan)
		if err != nil {
			return err
		}
		fmt.Fprintf(ui.stdout, "Cluster %.12s is started.\n", id)
		ui.pin(op, id)
		ui.next("follow it with `prole-image status --watch`, and then run `prole-image kubeconfig`")
		return nil
	})
}

func pinCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "pin NODE",
		Short: "Work with the cluster of this machine from now on",
		Long: `Work with the cluster of this machine from now on. No machine is changed.

prole.lock names the first cluster that a command sees alone. This is for when
two answer, or when blank machines have started a new one in its place.`,
		Example: "  prole-image pin pi1",
	}
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		p, err := op.Machine(ctx, args[0])
		if err != nil {
			return err
		}
		was, id := op.Lock.ClusterID, p.Holder.ClusterID
		if id == "" {
			return hint.With(fmt.Errorf("%s has joined no cluster", args[0]),
				"name one that `prole-image status` shows as joined")
		}
		op.Lock.ClusterID = id
		if err := op.Lock.Save(); err != nil {
			return err
		}
		fmt.Fprintf(ui.stdout, "%s names cluster %.12s.\n", lock.FileName, id)
		if was != "" && was != id {
			ui.say("It named %.12s, and images that were built for that one do not join this.", was)
		}
		ui.next("commit %s, and run `prole-image kubeconfig`", lock.FileName)
		return nil
	})
}
