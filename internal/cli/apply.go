package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/image/addons"
	"github.com/prole-image/prole-image/internal/image/nodebin"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

func applyCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "apply [NODE]",
		Long: `Bring running nodes to the config.

It shows the difference first, with what will restart or reboot, and what it
does not change. Servers go one at a time, then one agent, then batches. A node
that is not healthy and in reach by the deadline undoes the change by itself.
A node that is off catches up when it returns.

The node binary of this release goes along. k3s itself changes with upgrade.`,
		Example: `  prole-image apply --dry-run
  prole-image apply --dry-run --json --exit-code
  prole-image apply
  prole-image apply pi2`,
		Args: cobra.MaximumNArgs(1),
	}
	flags := cmd.Flags()
	yes := flags.BoolP("yes", "y", false, "change without asking")
	dryRun := flags.Bool("dry-run", false, "only show the difference")
	asJSON := flags.Bool("json", false, "print the difference as JSON")
	exitCode := flags.Bool("exit-code", false,
		"with --dry-run, exit with 3 if there are changes, and with 1 if a node does not answer")
	overwrite := flags.Bool("overwrite", false, "replace changes that another copy of the config has applied")
	how := rollingFlags(cmd, ui, 10*time.Minute, "how long a node may take to be healthy, before it undoes the change")
	flags.IntVar(&how.MaxUnavailable, "max-unavailable", 0,
		"change at most `N` agents at once (default half of them, or a quarter where pods must stop)")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		switch {
		case how.Timeout < time.Minute:
			return badUsage(errors.New("no node can show that it is healthy in under a minute"),
				"give a longer --timeout")
		case flags.Changed("max-unavailable") && how.MaxUnavailable < 1:
			return badUsage(errors.New("--max-unavailable must be at least 1"), "give 1 for one node at a time")
		case *exitCode && !*dryRun:
			return badUsage(errors.New("--exit-code goes with --dry-run"), "add that, or leave it out")
		}
		return nil
	}
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		a, err := previewApply(ctx, ui, op, strings.Join(args, ""), *dryRun, *overwrite)
		if err != nil {
			return err
		}
		report, result := newApplyReport(a), ui.stdout
		if *asJSON {
			err, result = printJSON(ui.stdout, report), ui.stderr
		} else {
			_, err = fmt.Fprint(ui.stdout, report)
		}
		switch {
		case err != nil, *dryRun && !*exitCode:
			return err
		case *dryRun:
			return cmp.Or(report.verdict(), a.Failed())
		case !a.Needed():
			return a.Failed()
		}
		if err := a.KeepsQuorum(ctx, *how); err != nil {
			return err
		}
		if err := ui.consent(ctx, *yes || !a.Changes() && len(a.Silent) == 0, report.question()); err != nil {
			return err
		}
		if err := a.Run(ctx, *how); err != nil {
			return err
		}
		fmt.Fprintf(result, "Revision %d is applied%s.\n", a.Number(), report.exceptions())
		ui.pin(op, a.ClusterID())
		ui.next("commit the config and %s, so that other operators build on this revision", lock.FileName)
		return a.Failed()
	})
}

// previewApply asks the nodes what the config would change.
func previewApply(ctx context.Context, ui *ui, op *operator.Operator, node string, dryRun, overwrite bool,
) (_ *operator.Applying, err error) {
	op.Project.Config, err = config.Load(op.Project.ConfigPath)
	if err != nil {
		return nil, err
	}
	if !dryRun {
		op.Project.IgnoreSecrets(ui.stderr) // only now are the secrets' files known
	}
	a, err := op.StartApply(ctx, node)
	if err != nil {
		return nil, err
	}
	if err := a.Overtaken(); err != nil && !overwrite && !dryRun {
		return nil, err
	} else if err != nil {
		ui.warn(err.Error())
	}
	content, files, err := gather(ctx, ui, op.Project, a.Arches, dryRun)
	if err != nil {
		return nil, err
	}
	return a, a.Preview(ctx, content, files)
}

// gather makes a revision's content from the project.
func gather(ctx context.Context, ui *ui, p *project.Project, arches []string,
	dryRun bool) (c revision.Content, _ operator.Files, _ error) {
	client, cache, err := downloads(ui)
	if err != nil {
		return c, nil, err
	}
	defer cache.Close()
	files := operator.Files{}
	options := addons.Options{Project: p, Client: client, Cache: cache, Log: ui.stderr, DryRun: dryRun}
	rendered, err := addons.Render(ctx, options)
	if err != nil {
		return c, nil, err
	}
	ui.warn(rendered.Warnings...)
	if rendered.Bundle != nil {
		c.Addons = files.Add(rendered.Bundle)
	}
	c.Binaries = map[string]revision.Digest{}
	for _, arch := range arches {
		binary, err := nodebin.Get(ctx, arch, cache, ui.stderr)
		if err != nil {
			return c, nil, err
		}
		c.Binaries[arch] = files.Add(binary)
	}
	c.Config, err = p.Config.Portable(func(f config.File) (string, error) {
		digest, err := files.AddExtra(f)
		c.Files = append(c.Files, digest)
		return string(digest), err
	})
	return c, files, err
}
