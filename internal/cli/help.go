package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
)

// addHelp adds cobra's help command, with an example, and makes an unknown topic bad usage.
func addHelp(root *cobra.Command) {
	root.InitDefaultHelpCmd()
	help, _, _ := root.Find([]string{"help"}) // it has just been added
	help.Use, help.Short, help.Long = "help [COMMAND]", "Explain a command", ""
	help.Example = "  prole-image help build"
	help.Args = func(_ *cobra.Command, args []string) error {
		if _, rest, err := root.Find(args); err != nil || len(rest) == 0 {
			return err
		}
		return fmt.Errorf("there is no command %q", strings.Join(args, " "))
	}
}

// commands lists cmd and all below it that are not hidden, each before its subcommands.
func commands(cmd *cobra.Command) []*cobra.Command {
	all := []*cobra.Command{cmd}
	for _, sub := range cmd.Commands() {
		if !sub.Hidden {
			all = append(all, commands(sub)...)
		}
	}
	return all
}
