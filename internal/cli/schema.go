package cli

import (
	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/shared/config"
)

func schemaCommand(ui *ui) *cobra.Command {
	return &cobra.Command{
		Use:     "schema",
		Short:   "Print the config's JSON Schema, for an editor",
		Example: "  prole-image schema > " + config.SchemaFile,
		RunE: func(*cobra.Command, []string) error {
			_, err := ui.stdout.Write(config.Schema())
			return err
		},
	}
}
