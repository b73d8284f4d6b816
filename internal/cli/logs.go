package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func logsCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "logs NODE",
		Long: `Show a machine's journal: its boot steps, and k3s.

NODE is a name or an address. The machine need not have joined.`,
		Example: `  prole-image logs prole-1a2b3c4d
  prole-image logs 192.0.2.10 -f -n 20`,
	}
	var query protocol.LogQuery
	cmd.Flags().BoolVarP(&query.Follow, "follow", "f", false, "go on with new entries, until Ctrl-C")
	cmd.Flags().Uint32VarP(&query.Lines, "lines", "n", 200, "start with the last `N` entries")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		machine, err := op.Machine(ctx, args[0])
		if err != nil {
			return err
		}
		journal, err := protocol.ReadLogs.Open(ctx, op.Credential, machine, query)
		if err == nil {
			defer journal.Close()
			err = protocol.CopyLines(ui.stdout, journal)
		}
		if err == nil || query.Follow && ctx.Err() != nil {
			return nil //nolint:nilerr // Ctrl-C is how following ends
		}
		return hint.With(fmt.Errorf("read the journal of %s: %s", args[0], text.Printable(err.Error())),
			"see with `prole-image status` whether it is up, and run this again")
	})
}
