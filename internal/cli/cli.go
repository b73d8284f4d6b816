// Package cli is the prole-image command. Results go to stdout; progress,
// warnings and hints go to stderr. Each file holds the commands of one subject.
package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project"
)

// Run runs the command line args, which leave out the program's name, and
// returns the exit status: 0 done, 1 failed, 2 bad usage or config.
func Run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	ui := newUI(stdin, stdout, stderr)
	root := rootCommand(ui)
	root.SetArgs(append([]string{}, args...)) // for nil, cobra would read os.Args
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)

	// Whatever cobra refuses before a command starts is bad usage.
	started := false
	root.PersistentPreRun = func(*cobra.Command, []string) { started = true }
	cmd, err := root.ExecuteContextC(ctx)
	switch status, passedOn := errors.AsType[exitStatus](err); {
	case err == nil, passedOn:
		return int(status)
	case ctx.Err() != nil:
		err = errors.New("interrupted")
	case !started:
		err = badUsage(err, "see `%s --help`", cmd.CommandPath())
	}
	ui.fail(err)
	return hint.ExitCode(err)
}

// The help lists commands in the order in which they are added.
func init() { cobra.EnableCommandSorting = false }

func rootCommand(ui *ui) *cobra.Command {
	root := &cobra.Command{
		Use:   "prole-image",
		Short: "Flash one image to every boot disk, power the machines on, get a k3s cluster",
		Example: `  prole-image build --board rpi4
  sudo prole-image flash prole-rpi4.img /dev/sdb
  prole-image status --watch
  prole-image kubeconfig && kubectl get nodes`,
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate("prole-image {{.Version}}\n")
	addTask(root, "Make a cluster",
		initCommand(ui),
		buildCommand(ui),
		flashCommand(ui),
		statusCommand(ui),
		kubeconfigCommand(ui),
	)
	addTask(root, "Look after it",
		healthCommand(ui),
		logsCommand(ui),
		sshCommand(ui),
		applyCommand(ui),
		updateCommand(ui),
		upgradeCommand(ui),
		rebootCommand(ui),
		shutdownCommand(ui),
		backupCommand(ui),
	)
	addTask(root, "Add and remove machines",
		identifyCommand(ui),
		approveCommand(ui),
		claimCommand(ui),
		installCommand(ui),
		bundleCommand(ui),
		removeCommand(ui),
	)
	addTask(root, "Repair a cluster",
		recoverCommand(ui),
		restoreCommand(ui),
		foundCommand(ui),
		pinCommand(ui),
		supportCommand(ui),
	)
	addTask(root, "Control access",
		operatorCommand(ui),
		revokeCommand(ui),
		keyCommand(ui),
		tokenCommand(ui),
	)
	addTask(root, "Work with configs and images",
		validateCommand(ui),
		schemaCommand(ui),
		boardsCommand(ui),
		inspectCommand(ui),
		cacheCommand(ui),
	)
	addTask(root, "About this program",
		completionCommand(),
		versionCommand(ui),
		helpCommand(root),
	)
	// A command states each thing once: its arguments in its usage line, and its summary as the first line of its help.
	for _, cmd := range commands(root)[1:] {
		summary, _, _ := strings.Cut(cmd.Long, ".\n")
		cmd.Short = cmp.Or(cmd.Short, summary)
		if cmd.Args == nil {
			cmd.Args = takes(argumentUsage.FindAllString(flagUsage.ReplaceAllString(cmd.Use, ""), -1)...)
		}
	}
	complete(root)
	return root
}

// addTask adds commands, which the help and the man page list under a title.
func addTask(root *cobra.Command, title string, commands ...*cobra.Command) {
	root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
	for _, cmd := range commands {
		cmd.GroupID = title
	}
	root.AddCommand(commands...)
}

// configFlag adds --config, which also locates the key and the lock.
func configFlag(cmd *cobra.Command) *string {
	const usage = "the config `FILE`; the key and the lock are beside it"
	return cmd.Flags().StringP("config", "c", project.DefaultConfig, usage)
}

// takes checks a command's arguments against their names.
func takes(names ...string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < len(names) {
			return fmt.Errorf("%s needs %s", cmd.Name(), strings.Join(names[len(args):], " and "))
		}
		if len(args) > len(names) {
			return fmt.Errorf("%s does not take the argument %q", cmd.Name(), args[len(names)])
		}
		return nil
	}
}

// badUsage makes err exit with status 2, and gives it a next step. It returns nil for a nil err.
func badUsage(err error, format string, args ...any) error {
	return hint.Usage(hint.With(err, format, args...))
}

// exists reports false only for a path that is surely not there.
func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

func printJSON(w io.Writer, v any) error {
	enc := json.NewEncoder(w)
	enc.SetIndent("", "  ")
	enc.SetEscapeHTML(false)
	return enc.Encode(v)
}

// group is a command that only holds others.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, Example: commands[0].Example, Args: cobra.NoArgs}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return badUsage(fmt.Errorf("%s needs a command", name), "see `%s --help`", cmd.CommandPath())
	}
	cmd.AddCommand(commands...)
	return cmd
}
