package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
)

func supportCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "support FILE",
		Long: `Write one archive to attach to a report, with no secret in it.

It is a gzipped tar of status, health, versions, the config, and the logs of
every machine that answers. Names and addresses of machines stay in it.`,
		Example: "  prole-image support report.tar.gz",
	}
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		switch {
		case args[0] == "-" || args[0] == "":
			return badUsage(errors.New("support writes a file"), "name one, such as report.tar.gz")
		case exists(args[0]):
			return hint.With(fmt.Errorf("%s exists, and support replaces no file", args[0]), "name another")
		}
		ui.say("Asking every machine")
		missing, err := op.Support(ctx, args[0], version())
		if err != nil {
			return err
		}
		for _, what := range missing {
			ui.warn("it lacks " + what)
		}
		fmt.Fprintf(ui.stdout, "Wrote %s.\n", args[0])
		ui.next("look through it before you publish it: it names your machines and their addresses")
		return nil
	})
}
