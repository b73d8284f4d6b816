package cli

import (
	"cmp"
	"fmt"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// release is set with the linker's -X flag for a build that has no version control to ask.
var release string

func version() string {
	built := ""
	if info, ok := debug.ReadBuildInfo(); ok {
		built = info.Main.Version
	}
	return cmp.Or(release, built, "(devel)")
}

func versionCommand(ui *ui) *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the version",
		Example: "  prole-image version",
		RunE: func(*cobra.Command, []string) error {
			_, err := fmt.Fprintln(ui.stdout, "prole-image", version())
			return err
		},
	}
}
