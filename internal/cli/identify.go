package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func identifyCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "identify NODE",
		Long: `Blink a machine's LED and mark its console for a minute.

NODE is a name or an address. The machine need not have joined. On a Pi it is
the green LED, which flashes five times a second.`,
		Example: "  prole-image identify prole-1a2b3c4d",
	}
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		machine, err := op.Reach(ctx, args[0])
		if err != nil {
			return err
		}
		shown, err := protocol.Identify.Call(ctx, op.Credential, machine, protocol.None{})
		const label = "compare its label with `prole-image status --wide`"
		var does string
		switch {
		case errors.Is(err, protocol.ErrUnknownCall):
			return hint.With(fmt.Errorf("the release on %s has no identify", args[0]), "run `prole-image apply` first")
		case err != nil:
			return hint.With(fmt.Errorf("identify %s: %w", args[0], err), "see how it is with `prole-image status`")
		case shown.LED == "" && !shown.Console:
			return hint.With(fmt.Errorf("%s has no LED that it can blink, and no console", args[0]), label)
		case shown.LED == "":
			does = "has no LED that it can blink, and only marks its console"
			defer ui.next("if it has no screen, " + label)
		case shown.Console:
			does = "blinks its LED " + shown.LED + " and marks its console"
		default:
			does = "has no console, and only blinks its LED " + shown.LED
		}
		_, err = fmt.Fprintf(ui.stdout, "%s %s for a minute.\n", args[0], does)
		return err
	})
}
