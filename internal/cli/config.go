package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/image/addons"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/config"
)

func validateCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "validate",
		Short: "Check the config, and report every fault with its fix",
		Example: `  prole-image validate
  prole-image validate --config lab/prole.yaml --json`,
	}
	path := configFlag(cmd)
	asJSON := cmd.Flags().Bool("json", false, "print the verdict and the faults as JSON")
	cmd.RunE = func(*cobra.Command, []string) error {
		cfg, err := config.Load(*path)
		if err == nil {
			err = addons.Check(cfg, *path)
		}
		faults, faulty := errors.AsType[*config.Faults](err)
		if err != nil && (!faulty || !*asJSON) {
			return err
		}
		if !*asJSON {
			_, err := fmt.Fprintln(ui.stdout, *path, "is valid")
			return err
		}
		verdict := struct {
			Valid  bool           `json:"valid"`
			Faults []config.Fault `json:"faults"`
		}{true, []config.Fault{}}
		if faulty {
			verdict.Valid, verdict.Faults = false, faults.List
			err = hint.Usage(fmt.Errorf("%s is not valid", *path))
		}
		return errors.Join(err, printJSON(ui.stdout, verdict))
	}
	return cmd
}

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
