package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/imagebuild"
)

func boardsCommand(ui *ui) *cobra.Command {
	return &cobra.Command{
		Use:     "boards",
		Short:   "List the boards, and the bases that each can use",
		Example: "  prole-image boards",
		RunE: func(*cobra.Command, []string) error {
			table := ui.table()
			for i, board := range boards.All() {
				if i > 0 {
					fmt.Fprintln(table)
				}
				fmt.Fprintf(table, "%s: %s (%s)\n", board.Name, board.Description, strings.Join(board.Arches, ", "))
				for _, base := range board.Bases() {
					if base.Name == board.DefaultBase {
						base.Description += " (default)"
					}
					fmt.Fprintf(table, "  %s\t%s\n", base.Name, base.Description)
				}
				if imagebuild.DebianBoots(board) {
					fmt.Fprintf(table, "  %s\tDebian, made on this computer with mmdebstrap\n", imagebuild.BaseDebian)
				}
			}
			return table.Flush()
		},
	}
}
