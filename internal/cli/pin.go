package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/project/lock"
)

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
