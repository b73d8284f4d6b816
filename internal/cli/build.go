package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/imagebuild"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/provision/bundle"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

func buildCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "build --board BOARD",
		Short: "Build an image",
		Long: `Build an image that can go on every boot disk of a cluster.

With no config, build writes a commented prole.yaml. It creates the cluster key
prole.key beside the config, and pins what it downloads in prole.lock.

Roles:
  auto    joins the cluster if there is one, and starts one if none answers
  init    a server; starts the cluster unless one exists
  server  joins as a server, and never starts a cluster
  agent   joins as an agent, and never starts a cluster

Environment:
  XDG_CACHE_HOME     holds the cache of downloads
  PROLE_MIRROR       serves https://SITE/PATH as $PROLE_MIRROR/SITE/PATH
  SOURCE_DATE_EPOCH  the time given to the image, in place of the lock's`,
		Example: `  prole-image build --board rpi4
  prole-image build --board x86 --role agent -o agent.img.zst
  prole-image build --board rpi4 --base retropie.img.gz --k3s at-boot --dry-run`,
	}
	var o imagebuild.Options
	flags := cmd.Flags()
	flags.StringVar(&o.Base, "base", "",
		"the system to start from, as `NAME|FILE|URL` (default: the board's vendor image)")
	flags.StringVarP(&o.Output, "output", "o", "",
		"the `FILE` to write, compressed if it ends in .zst or .xz (default prole-BOARD[-ROLE].img)")
	flags.BoolVar(&o.DryRun, "dry-run", false, "print the changes to the base, and write no image, config, key or lock")
	return builds(ui, cmd, &o, ".img", func(ctx context.Context) error { return build(ctx, ui, o) })
}

// builds adds the flags that build and bundle share, and makes cmd complete o from them and run f.
func builds(ui *ui, cmd *cobra.Command, o *imagebuild.Options, extension string,
	f func(context.Context) error) *cobra.Command {
	o.Log, o.Progress = ui, ui.progress
	flags := cmd.Flags()
	board := flags.StringP("board", "b", "", "the `BOARD` to build for; \"prole-image boards\" lists them")
	configPath := configFlag(cmd)
	flags.StringVar(&o.K3s, "k3s", "",
		"the k3s to use, as `VERSION|FILE|at-boot`, or a channel (default: k3s.version in the config)")
	flags.StringVar((*string)(&o.Role), "role", string(config.RoleAuto),
		"the machines' `ROLE`: auto, init, server or agent")
	flags.BoolVar(&o.Update, "update", false, "look for a newer base, k3s, Tailscale and add-ons than the lock pins")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if *board == "" {
			return badUsage(errors.New(cmd.Name()+" needs --board"),
				"add --board rpi4, or another that `prole-image boards` lists")
		}
		o.Board, err = boards.Lookup(*board)
		if err != nil {
			return err
		}
		if !slices.Contains(config.Roles, o.Role) {
			return badUsage(fmt.Errorf("unknown role %q", o.Role), "use auto, init, server or agent")
		}
		o.Epoch, err = sourceDateEpoch()
		if err != nil {
			return err
		}
		o.Output = cmp.Or(o.Output, defaultOutput(o.Board, o.Role)+extension)
		o.Project, err = startProject(cmd.Context(), ui, *configPath, flags.Changed("config"), o.DryRun)
		if err == nil {
			o.Client, o.Cache, err = downloads(ui)
		}
		if err != nil {
			return err
		}
		defer o.Cache.Close()
		return f(cmd.Context())
	}
	return cmd
}

func defaultOutput(board boards.Board, role config.Role) string {
	if role == config.RoleAuto {
		return "prole-" + board.Name
	}
	return fmt.Sprintf("prole-%s-%s", board.Name, role)
}

func sourceDateEpoch() (time.Time, error) {
	text := os.Getenv("SOURCE_DATE_EPOCH")
	if text == "" {
		return time.Time{}, nil
	}
	seconds, err := strconv.ParseUint(text, 10, 32)
	if err != nil {
		return time.Time{}, badUsage(fmt.Errorf("SOURCE_DATE_EPOCH is %q, which is no time", text),
			"set it to seconds since 1970, or unset it")
	}
	return time.Unix(int64(seconds), 0).UTC(), nil
}

// startProject makes up a config only where none was named: a named one that is missing is a typo.
func startProject(ctx context.Context, ui *ui, path string, named, dryRun bool) (*project.Project, error) {
	if named || exists(path) {
		return project.Start(path, nil)
	}
	ui.say("There is no %s, so this build starts from the defaults", path)
	keys, err := offerKeys(ctx, ui, ui.interactive && !dryRun)
	if err != nil {
		return nil, err
	}
	return project.Start(path, &config.Starter{SSHKeys: keys})
}

// downloads opens the cache, which the caller closes.
func downloads(ui *ui) (*download.Client, *download.Cache, error) {
	cache, err := download.OpenCache("")
	if err != nil {
		return nil, nil, err
	}
	cache.Waiting = func(label string) { ui.say("Waiting for another build to finish %s", label) }
	return &download.Client{Mirror: os.Getenv(download.MirrorEnv), Progress: ui.progress}, cache, nil
}

func build(ctx context.Context, ui *ui, o imagebuild.Options) error {
	result, err := imagebuild.Build(ctx, o)
	if err != nil {
		return err
	}
	ui.warn(result.Warnings...)
	if o.DryRun {
		defer ui.next("run it again without --dry-run to write %s", o.Output)
		return printPlan(ui, result.Changes)
	}
	if _, err := fmt.Fprintln(ui.stdout, o.Output); err != nil {
		return err
	}
	if runtime.GOOS == "windows" {
		ui.next("write %s to each boot disk with Raspberry Pi Imager (\"Use custom\", with no customisation), "+
			"and power the machines on", o.Output)
		return nil
	}
	ui.next("write it to each boot disk, and power the machines on. With no device, this lists the disks:\n"+
		"  sudo prole-image flash %s DEVICE", o.Output)
	return nil
}

// printPlan lists changes. It shows no content, so it shows no secret.
func printPlan(ui *ui, changes []plan.Change) error {
	table := ui.table()
	for _, c := range changes {
		mode, what := fmt.Sprintf("%04o %d:%d", c.Mode.Perm(), c.UID, c.GID), c.Path
		switch c.Op {
		case plan.OpSymlink:
			mode, what = "", what+" -> "+c.Target
		case plan.OpRemove:
			mode = ""
		}
		fmt.Fprintf(table, "%s\t%s\t%s  (%s)\n", c.Op, mode, text.PrintableLines(what), text.PrintableLines(c.Why))
	}
	return table.Flush()
}

func bundleCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "bundle --board BOARD",
		Long: `Write the file that makes a running machine a node, or adopts its k3s.

It holds what an image does but the base, with the same secrets. It is for a
machine that runs Debian, Ubuntu or Raspberry Pi OS, and is not to be flashed.`,
		Example: `  prole-image bundle --board x86
  prole-image bundle --board rpi3 --arch arm --role agent`,
	}
	var o imagebuild.Options
	arch := cmd.Flags().String("arch", "",
		"the `ARCH` of the machine's programs: amd64, arm64 or arm (default: the board's)")
	cmd.Flags().StringVarP(&o.Output, "output", "o", "", "the `FILE` to write (default prole-BOARD[-ROLE].tar.gz)")
	return builds(ui, cmd, &o, ".tar.gz", func(ctx context.Context) error {
		result, err := imagebuild.Bundle(ctx, o, *arch)
		if err != nil {
			return err
		}
		ui.warn(result.Warnings...)
		fmt.Fprintln(ui.stdout, o.Output)
		ui.next("copy it to the machine, and there run:\n  tar xzf %[1]s %[2]s\n  sudo ./%[2]s install %[1]s --dry-run",
			filepath.Base(o.Output), bundle.Program)
		return nil
	})
}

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
