package cli

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/imagebuild"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// completionTimeout is how long Tab waits for machines to answer.
const completionTimeout = time.Second

// complete has the shell complete every command of a finished tree, by its usage line and its flags.
func complete(root *cobra.Command) {
	for _, cmd := range commands(root) {
		if cmd.ValidArgsFunction == nil && cmd.ValidArgs == nil && !cmd.HasSubCommands() {
			cmd.ValidArgsFunction = completeArgument
		}
		// Each fails where there is no such flag, or it has its own completion.
		_ = cmd.RegisterFlagCompletionFunc("board", completeBoards)
		_ = cmd.RegisterFlagCompletionFunc("base", completeBases)
		_ = cmd.RegisterFlagCompletionFunc("role", completeRoles)
		_ = cmd.RegisterFlagCompletionFunc("peer", cobra.NoFileCompletions)
	}
}

// Cobra's own completion command has no examples.
func completionCommand() *cobra.Command {
	shells := []string{"bash", "zsh", "fish", "powershell"}
	return &cobra.Command{
		Use:   "completion SHELL",
		Short: "Print the script that makes Tab complete commands, boards and nodes",
		Long: `Print the script that makes Tab complete commands, boards, bases and nodes.

SHELL is bash, zsh, fish or powershell. Put its line below into the shell's
start-up file; the .deb needs none. Bash needs the bash-completion package,
and zsh needs compinit.`,
		Example: `  source <(prole-image completion bash)
  source <(prole-image completion zsh)
  prole-image completion fish | source
  prole-image completion powershell | Out-String | Invoke-Expression`,
		ValidArgs: shells,
		Args: cobra.MatchAll(takes("SHELL"), func(_ *cobra.Command, args []string) error {
			if !slices.Contains(shells, args[0]) {
				return fmt.Errorf("the shell %q is not one of %s", args[0], strings.Join(shells, ", "))
			}
			return nil
		}),
		RunE: func(cmd *cobra.Command, args []string) error {
			root, out := cmd.Root(), cmd.OutOrStdout()
			switch args[0] {
			case "bash":
				return root.GenBashCompletionV2(out, true)
			case "zsh":
				return root.GenZshCompletion(out)
			case "fish":
				return root.GenFishCompletion(out, true)
			}
			return root.GenPowerShellCompletionWithDesc(out)
		},
	}
}

func completeArgument(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	switch placeholder(cmd, len(args)) {
	case "NODE":
		names := slices.DeleteFunc(nodeNames(cmd), func(name string) bool { return slices.Contains(args, name) })
		return beginning(typed, names), cobra.ShellCompDirectiveNoFileComp
	case "", "DISK", "NAME", "VERSION": // a DISK is a node's, and not this computer's
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return nil, cobra.ShellCompDirectiveDefault
}

var (
	flagUsage     = regexp.MustCompile(`[ \[]--?[a-z][a-z-]*([ =][A-Z]+)?`)
	argumentUsage = regexp.MustCompile(`([A-Z]+)\]?( ?\.\.\.)?`)
)

// placeholder returns the usage line's name for the argument at an index, or "" past the last.
func placeholder(cmd *cobra.Command, index int) string {
	for i, match := range argumentUsage.FindAllStringSubmatch(flagUsage.ReplaceAllString(cmd.Use, ""), -1) {
		if repeats := match[2] != ""; i == index || repeats {
			return match[1]
		}
	}
	return ""
}

// nodeNames reports no error, as the shell has nowhere to show one.
func nodeNames(cmd *cobra.Command) []string {
	path, err := cmd.Flags().GetString("config")
	if err != nil {
		return nil
	}
	peers, _ := cmd.Flags().GetStringSlice("peer")
	op, err := operator.Open(path, peers)
	if err != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
	defer cancel()
	return shellWords(op.Names(ctx))
}

var hostName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)

// shellWords sorts names that nodes gave themselves, and drops any that a
// terminal, a shell or our own flag parser could read as more than a name.
func shellWords(names []string) []string {
	names = slices.DeleteFunc(names, func(name string) bool { return !hostName.MatchString(name) })
	slices.Sort(names)
	return slices.Compact(names)
}

func completeBoards(_ *cobra.Command, _ []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	var all []cobra.Completion
	for _, board := range boards.All() {
		all = append(all, cobra.CompletionWithDesc(board.Name, board.Description))
	}
	return beginning(typed, all), cobra.ShellCompDirectiveNoFileComp
}

// completeBases offers the bases of the board, once that is known. Where none fits, the shell offers files.
func completeBases(cmd *cobra.Command, _ []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	candidates := boards.All()
	name, _ := cmd.Flags().GetString("board")
	if board, err := boards.Lookup(name); err == nil {
		candidates = []boards.Board{board}
	}
	var all []cobra.Completion
	for _, board := range candidates {
		for _, base := range board.Bases() {
			all = append(all, base.Name)
		}
		if imagebuild.DebianBoots(board) {
			all = append(all, imagebuild.BaseDebian)
		}
	}
	slices.Sort(all)
	return beginning(typed, slices.Compact(all)), cobra.ShellCompDirectiveDefault
}

func completeRoles(_ *cobra.Command, _ []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	var all []cobra.Completion
	for _, role := range config.Roles {
		all = append(all, string(role))
	}
	return beginning(typed, all), cobra.ShellCompDirectiveNoFileComp
}

// beginning keeps the completions that begin with what was typed.
func beginning(typed string, all []cobra.Completion) []cobra.Completion {
	return slices.DeleteFunc(all, func(c cobra.Completion) bool { return !strings.HasPrefix(c, typed) })
}
