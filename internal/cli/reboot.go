package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/operator"
)

func rebootCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reboot NODE|--all",
		Short: "Drain and reboot a node, or every node in turn, and wait for its return",
		Example: `  prole-image reboot pi2
  prole-image reboot --all`,
	}
	how := rollingFlags(cmd, ui, 15*time.Minute, "how long each machine may take to drain and return")
	all := cmd.Flags().Bool("all", false, "reboot every member, servers first, one at a time")
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if *all && len(args) == 0 || !*all && len(args) == 1 {
			return nil
		}
		return errors.New("reboot needs either one NODE or --all")
	}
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

// rollingFlags gives --timeout and --force to a command that may stop servers.
func rollingFlags(cmd *cobra.Command, ui *ui, timeout time.Duration, timeoutUsage string) *operator.Rolling {
	how := &operator.Rolling{Tell: ui.tell}
	cmd.Flags().DurationVar(&how.Timeout, "timeout", timeout, timeoutUsage)
	cmd.Flags().BoolVar(&how.Force, "force", false, "stop a server even if etcd loses its quorum meanwhile")
	return how
}
