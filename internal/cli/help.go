package cli

import (
	"cmp"
	"fmt"
	"io"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// helpCommand is cobra's own, with an example, and with an unknown topic as bad usage.
func helpCommand(root *cobra.Command) *cobra.Command {
	root.InitDefaultHelpCmd()
	help, _, _ := root.Find([]string{"help"}) // it has just been added
	root.RemoveCommand(help)                  // for the caller to place
	help.Use, help.Short, help.Long = "help [COMMAND]", "Explain a command", ""
	help.Example = "  prole-image help build"
	help.Args = func(_ *cobra.Command, args []string) error {
		if _, rest, err := root.Find(args); err != nil || len(rest) == 0 {
			return err
		}
		return fmt.Errorf("there is no command %q", strings.Join(args, " "))
	}
	return help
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

const manualEnd = `.SH EXIT STATUS
0 when done, 1 after a failure, and 2 for bad usage or a bad config.
apply \-\-dry\-run \-\-exit\-code gives 3 if there are changes.
.SH FILES
.TP
.I prole.yaml
The config, in the working directory.
.TP
.I prole.key
The cluster key, beside the config. Back it up, and keep it out of version control.
.TP
.I prole.lock
The versions and checksums that builds use, beside the config. It is safe to commit.
.TP
.I $XDG_CACHE_HOME/prole\-image
Downloads and unpacked bases.
.SH SEE ALSO
.I /usr/share/doc/prole\-image/README.md
`

// Manual returns the man page, in roff: one page with the help of every command.
// Cobra's generator would read the help as Markdown, and run its tables together.
func Manual(version string, date time.Time) string {
	root := rootCommand(newUI(nil, io.Discard, io.Discard))
	var page strings.Builder
	fmt.Fprintf(&page, ".TH PROLE\\-IMAGE 1 %s \"prole\\-image %s\"\n.nh\n.ad l\n", date.Format(time.DateOnly),
		roff(version))
	fmt.Fprintf(&page, ".SH NAME\nprole\\-image \\- %s\n", roff(root.Short))
	page.WriteString(".SH SYNOPSIS\n.B prole\\-image\n.I COMMAND\n.RI [ FLAGS ]\n.SH DESCRIPTION\n")
	manualEntry(&page, root)
	task := ""
	for _, cmd := range commands(root)[1:] {
		if cmd.Parent() == root && cmd.GroupID != task {
			task = cmd.GroupID
			fmt.Fprintf(&page, ".SH %s\n", roff(strings.ToUpper(task)))
		}
		fmt.Fprintf(&page, ".SS\n%s\n", roff(cmd.Parent().CommandPath()+" "+cmd.Use))
		manualEntry(&page, cmd)
	}
	return page.String() + manualEnd
}

func manualEntry(page io.Writer, cmd *cobra.Command) {
	for paragraph := range strings.SplitSeq(cmp.Or(cmd.Long, cmd.Short+"."), "\n\n") {
		if strings.Contains(paragraph, "  ") { // a table
			fmt.Fprintf(page, ".PP\n.nf\n%s\n.fi\n", roff(paragraph))
		} else {
			fmt.Fprintf(page, ".PP\n%s\n", roff(paragraph))
		}
	}
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		if flag.Hidden {
			return
		}
		names := "--" + flag.Name
		if flag.Shorthand != "" {
			names = "-" + flag.Shorthand + ", " + names
		}
		value, usage := pflag.UnquoteUsage(flag)
		if !slices.Contains([]string{"", "0", "0s", "false", "[]"}, flag.DefValue) {
			usage += " (default " + flag.DefValue + ")"
		}
		fmt.Fprintf(page, ".TP\n\\fB%s\\fR \\fI%s\\fR\n%s\n", roff(names), roff(value), roff(usage))
	})
	fmt.Fprintf(page, ".PP\n.EX\n%s\n.EE\n", roff(cmd.Example))
}

// roff escapes text so that it shows as typed, and can be pasted into a shell.
func roff(text string) string {
	return strings.NewReplacer(`\`, `\e`, "-", `\-`, "'", `\(aq`, "`", `\(ga`, "~", `\(ti`, "^", `\(ha`,
		"\n.", "\n\\&.").Replace("\n" + text)[1:]
}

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
