package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/imagebuild"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// operatorName cannot be taken for a generation by revoke.
var operatorName = regexp.MustCompile(`^[a-z][a-z0-9-]{0,31}$`)

func operatorCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "add NAME",
		Long: `Write a credential for another administrator, without the cluster key.

With it beside the config as ` + project.OperatorFile + `, they can run every command
but those that need the key: build, bundle, found, operator add, key replace,
and revoke of an operator. "prole-image revoke NAME" ends it.`,
		Example: "  prole-image operator add on-call",
	}
	output := cmd.Flags().StringP("output", "o", "", "the `FILE` to write (default prole-operator-NAME.pem)")
	operates(cmd, func(_ context.Context, op *operator.Operator, args []string) error {
		name := args[0]
		switch {
		case op.Project.NeedKey() != nil:
			return op.Project.NeedKey()
		case !operatorName.MatchString(name) || name == trust.Owner:
			return badUsage(fmt.Errorf("%q is no name for an operator", name),
				"use up to 32 small letters, digits and hyphens, and not %s", trust.Owner)
		case op.Lock.Operators[name] != "":
			return hint.With(fmt.Errorf("%s has been an operator before, and a kubeconfig goes by the name", name),
				"choose another name")
		}
		cred, err := op.Project.Key.AddOperator(name)
		if err != nil {
			return err
		}
		path := cmp.Or(*output, "prole-operator-"+name+".pem")
		if err := project.WriteCredential(path, cred); err != nil {
			return hint.With(err, "name another file with -o")
		}
		op.Project.IgnoreSecrets(ui.stderr, path)
		op.Lock.Operators[name] = cred.KeyID
		if err := op.Lock.Save(); err != nil {
			return errors.Join(err, os.Remove(path)) // a credential that the lock does not list could not be revoked
		}
		fmt.Fprintln(ui.stdout, path)
		ui.next("commit %s, and give them this file in private. It goes beside the config, as %s", lock.FileName,
			project.OperatorFile)
		return nil
	})
	return group("operator", "Add administrators", cmd)
}

func revokeOperator(ctx context.Context, ui *ui, op *operator.Operator, name string, yes bool) error {
	if err := op.Project.NeedKey(); err != nil {
		return err
	}
	ui.say("No machine will answer the operator %s again, and their kubeconfig will have no rights.", name)
	if err := ui.consent(ctx, yes, "Revoke them?"); err != nil {
		return err
	}
	missed, err := op.RevokeOperator(ctx, name)
	if err != nil {
		return err
	}
	op.Lock.Operators[name] = lock.Revoked
	if err := op.Lock.Save(); err != nil {
		return hint.With(fmt.Errorf("the cluster has revoked them, but %s was not updated: %w", lock.FileName, err),
			"run this command again")
	}
	fmt.Fprintf(ui.stdout, "The operator %s is revoked.\n", name)
	ui.warnOfMissed(missed)
	if op.Project.Config.External != nil {
		ui.next("commit %s, and run this again for any machine that is off now", lock.FileName)
		return nil
	}
	ui.next("commit %s. If they are not to be trusted, look for what they may have left in the cluster, "+
		"and run `prole-image token rotate`", lock.FileName)
	return nil
}

func revokeCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "revoke CREDENTIAL",
		Long: `Stop the machines of an image from joining, or end an operator's rights.

CREDENTIAL is an image, or its generation as inspect shows it. Every image of
that generation or an earlier one is ended, whatever its board or role.
Members stay. Or it is the name of an operator that was added.`,
		Example: `  prole-image revoke prole-rpi4.img
  prole-image revoke 1
  prole-image revoke on-call`,
	}
	yes := cmd.Flags().BoolP("yes", "y", false, "revoke without asking")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		if op.Lock.Operators[args[0]] != "" {
			return revokeOperator(ctx, ui, op, args[0], *yes)
		}
		generation, err := generationOf(ctx, ui, op, args[0])
		if err != nil {
			return err
		}
		server, err := op.Server(ctx)
		if err != nil {
			return err
		}
		ui.say("No image of generation %d or earlier will join cluster %.12s again. Machines that have joined stay.",
			generation, server.Holder.ClusterID)
		if err := ui.consent(ctx, *yes, "Revoke them?"); err != nil {
			return err
		}
		ended, err := protocol.Revoke.Call(ctx, op.Credential, server, protocol.Revocation{Generation: generation})
		if err != nil {
			return fmt.Errorf("revoke generation %d: %w", generation, err)
		}
		// A stolen image can still start a false cluster, which the pin keeps later images out of.
		op.Lock.Generation, op.Lock.ClusterID = max(op.Lock.Generation, ended.Generation+1), server.Holder.ClusterID
		if err := op.Lock.Save(); err != nil {
			return hint.With(fmt.Errorf("the cluster has revoked it, but %s was not updated: %w", lock.FileName, err),
				"run this command again")
		}
		fmt.Fprintf(ui.stdout, "Generation %d is revoked.\n", ended.Generation)
		ui.next("commit %s and build again; new images are of generation %d, and join this cluster only", lock.FileName,
			op.Lock.Generation)
		return nil
	})
}

// generationOf reads a number or an image, and refuses what this project cannot have built.
func generationOf(ctx context.Context, ui *ui, op *operator.Operator, credential string) (int, error) {
	latest := op.Lock.Generation
	generation, err := strconv.Atoi(credential)
	if err != nil {
		if !exists(credential) {
			return 0, badUsage(fmt.Errorf("%s is neither a file nor a number", credential),
				"name an image, an operator that the lock lists, or a generation; the current one is %d", latest)
		}
		report, err := imagebuild.Inspect(ctx, credential, ui.progress)
		if err != nil {
			return 0, err
		}
		if report.Node == nil || report.Node.ClusterKey != op.Credential.KeyFingerprint() {
			return 0, badUsage(fmt.Errorf("%s was not built with this cluster key", credential),
				"check the image with `prole-image inspect`, and --config")
		}
		generation = report.Node.Generation
	}
	if generation < 1 || generation > latest {
		return 0, badUsage(fmt.Errorf("there is no generation %d: the latest is %d", generation, latest),
			"check the number; if someone else has built a later one, fetch their %s", lock.FileName)
	}
	return generation, nil
}
