package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// operatorName cannot be taken for a generation by revoke.
var operatorName = regexp.MustCompile(`^[a-z][a-z0-9-]{0,31}$`)

// group is a command that only holds others.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, Example: commands[0].Example, Args: cobra.NoArgs}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return badUsage(fmt.Errorf("%s needs a command", name), "see `%s --help`", cmd.CommandPath())
	}
	cmd.AddCommand(commands...)
	return cmd
}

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

func (u *ui) warnOfMissed(members []string) {
	if len(members) > 0 {
		u.warn("these members do not answer, and hear of it from a server once they are up: " +
			strings.Join(members, ", "))
	}
}
