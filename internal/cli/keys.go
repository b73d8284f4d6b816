package cli

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func keyCommand(ui *ui) *cobra.Command {
	return group("key", "Replace the cluster key", keyReplaceCommand(ui), keyUseCommand(ui))
}

func keyReplaceCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "replace",
		Short: "Give a live cluster a new key",
		Long: `Give a live cluster a new key. Members stay, and nothing restarts.

All that the old key has signed ends: images built so far, the other
operators, and every kubeconfig. If the key is lost, run this on a server:
  sudo prole-firstboot replace-key > prole.key.new`,
		Example: "  prole-image key replace",
	}
	yes := cmd.Flags().BoolP("yes", "y", false, "replace it without asking")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, _ []string) error {
		if err := op.Project.NeedKey(); err != nil {
			return err
		}
		ui.say("This ends every image built so far, every other operator, and every kubeconfig. Members stay.")
		if err := ui.consent(ctx, *yes, "Replace the cluster key?"); err != nil {
			return err
		}
		key, err := op.Project.NextKey(op.Credential)
		if err == nil {
			err = op.ReplaceKey(ctx, key)
		}
		if err != nil {
			return err
		}
		return useKey(ctx, ui, op, key)
	})
}

func keyUseCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "use FILE",
		Short:   "Make a key that the cluster has taken this config's key",
		Example: "  prole-image key use prole.key.new",
	}
	config, peers := configFlag(cmd), peerFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		key, err := project.ReadKey(args[0])
		if err != nil {
			return hint.With(err, "name the file that `prole-firstboot replace-key` printed")
		}
		p, err := project.OpenKeyless(*config)
		if err != nil {
			return err
		}
		cred, err := key.OperatorCredential()
		if err != nil {
			return err
		}
		p.IgnoreSecrets(ui.stderr, args[0])
		if old := p.Lock.Key; old != "" && old != key.Fingerprint() && !slices.Contains(cred.Earlier(), old) {
			return hint.With(fmt.Errorf("%s does not replace the key that %s names", args[0], p.Lock.Path()),
				"name its config with --config")
		}
		return useKey(cmd.Context(), ui, operator.New(p, cred, *peers), key)
	}
	return cmd
}

// useKey changes the project's files only once the cluster answers to the key.
func useKey(ctx context.Context, ui *ui, op *operator.Operator, key *trust.ClusterKey) error {
	missed, err := op.UnderKey(ctx, key)
	if err != nil {
		return fmt.Errorf("reach the cluster with the new key: %w", err)
	}
	retired, err := op.Project.UseKey(key)
	if err != nil {
		return err
	}
	fmt.Fprintf(ui.stdout, "%s is now the key %.16s.\n", op.Project.KeyPath(), key.Fingerprint())
	if retired != "" {
		ui.say("The old one is in %s, and may be deleted.", retired)
	}
	ui.warnOfMissed(missed)
	ui.next("back the key up, commit %s, and run `prole-image kubeconfig`. Build again for new machines", lock.FileName)
	return nil
}

func tokenCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "rotate",
		Long: `Change k3s's server token, on one server after another.

Agents never had it. Backups hold the token of their own time, but a snapshot
that k3s has taken before needs the old one.`,
		Example: "  prole-image token rotate",
	}
	yes := cmd.Flags().BoolP("yes", "y", false, "rotate it without asking")
	how := rollingFlags(cmd, ui, 15*time.Minute, "how long each server may take to return")
	operates(cmd, func(ctx context.Context, op *operator.Operator, _ []string) error {
		ui.say("This restarts k3s on each server in turn. Snapshots from before cannot be restored with the new token.")
		if err := ui.consent(ctx, *yes, "Rotate it?"); err != nil {
			return err
		}
		missed, err := op.RotateToken(ctx, *how)
		if err != nil {
			return err
		}
		fmt.Fprintln(ui.stdout, "The server token is rotated.")
		ui.warnOfMissed(missed)
		ui.next("take a new backup with `prole-image backup FILE`")
		return nil
	})
	return group("token", "Change k3s's server token", cmd)
}
