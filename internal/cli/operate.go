package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/project/lock"
)

// operates makes cmd run f as the operator of the cluster that its flags name.
func operates(cmd *cobra.Command, f func(context.Context, *operator.Operator, []string) error) *cobra.Command {
	config, peers := configFlag(cmd), peerFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		op, err := operator.Open(*config, *peers)
		if err != nil {
			return err
		}
		if !flagSet(cmd, "dry-run") {
			op.Project.IgnoreSecrets(cmd.ErrOrStderr())
		}
		// These three name the cluster themselves.
		if !flagSet(cmd, "dry-run") && !slices.Contains([]string{"found", "pin", "restore"}, cmd.Name()) {
			var said strings.Builder
			to := cmd.ErrOrStderr()
			if flagSet(cmd, "watch") {
				to = &said // a redrawn screen would wipe it out
				defer func() { fmt.Fprint(cmd.ErrOrStderr(), said.String()) }()
			}
			op.SeenAlone = func(id string) { (&ui{stderr: to}).pin(op, id) }
		}
		return f(cmd.Context(), op, args)
	}
	return cmd
}

func flagSet(cmd *cobra.Command, name string) bool {
	set, _ := cmd.Flags().GetBool(name) // false for a command that has no such flag
	return set
}

func peerFlag(cmd *cobra.Command) *[]string {
	return cmd.Flags().StringSlice("peer", nil, "also try this `ADDRESS`, where multicast does not reach")
}

// pin records the cluster so that later commands act on no other, and later images start none.
func (u *ui) pin(op *operator.Operator, clusterID string) {
	if op.Lock.ClusterID == clusterID {
		return
	}
	op.Lock.ClusterID = clusterID
	if err := op.Lock.Save(); err != nil {
		u.warn(fmt.Sprintf("%s does not name this cluster yet: %v", lock.FileName, err))
		return
	}
	u.say("%s now names cluster %.12s: commands act on it alone, and images built from now on start no other.",
		lock.FileName, clusterID)
}

func (u *ui) warnOfMissed(members []string) {
	if len(members) > 0 {
		u.warn("these members do not answer, and hear of it from a server once they are up: " +
			strings.Join(members, ", "))
	}
}

// rollingFlags gives --timeout and --force to a command that may stop servers.
func rollingFlags(cmd *cobra.Command, ui *ui, timeout time.Duration, timeoutUsage string) *operator.Rolling {
	how := &operator.Rolling{Tell: ui.tell}
	cmd.Flags().DurationVar(&how.Timeout, "timeout", timeout, timeoutUsage)
	cmd.Flags().BoolVar(&how.Force, "force", false, "stop a server even if etcd loses its quorum meanwhile")
	return how
}
