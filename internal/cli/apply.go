package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/image/addons"
	"github.com/prole-image/prole-image/internal/image/nodebin"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

func applyCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "apply [NODE]",
		Long: `Bring running nodes to the config, one at a time.

It shows the difference first, with what will restart or reboot. A node that is
not healthy and in reach by the deadline undoes the change by itself. A node
that is off catches up when it returns.

The node binary of this release goes along. k3s itself changes with upgrade.`,
		Example: `  prole-image apply --dry-run
  prole-image apply
  prole-image apply pi2`,
		Args: cobra.MaximumNArgs(1),
	}
	flags := cmd.Flags()
	yes := flags.BoolP("yes", "y", false, "change without asking")
	dryRun := flags.Bool("dry-run", false, "only show the difference")
	overwrite := flags.Bool("overwrite", false, "replace changes that another copy of the config has applied")
	how := rollingFlags(cmd, ui, 10*time.Minute, "how long a node may take to be healthy, before it undoes the change")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) (err error) {
		if how.Timeout < time.Minute {
			return badUsage(errors.New("no node can show that it is healthy in under a minute"),
				"give a longer --timeout")
		}
		op.Project.Config, err = config.Load(op.Project.ConfigPath)
		if err != nil {
			return err
		}
		a, err := op.StartApply(ctx, strings.Join(args, ""))
		if err != nil {
			return err
		}
		if err := a.Overtaken(); err != nil && !*overwrite && !*dryRun {
			return err
		} else if err != nil {
			ui.warn(err.Error())
		}
		content, files, err := gather(ctx, ui, op.Project, a.Arches, *dryRun)
		if err == nil {
			err = a.Preview(ctx, content, files)
		}
		if err != nil {
			return err
		}
		question := ui.showPreview(a)
		if *dryRun || !a.Needed() {
			return nil
		}
		if err := a.KeepsQuorum(ctx, *how); err != nil {
			return err
		}
		if err := ui.consent(ctx, *yes || !a.Changes() && len(a.Silent) == 0, question); err != nil {
			return err
		}
		if err := a.Run(ctx, *how); err != nil {
			return err
		}
		fmt.Fprintf(ui.stdout, "Revision %d is applied.\n", a.Number())
		ui.pin(op, a.ClusterID())
		ui.next("commit the config and %s, so that other operators build on this revision", lock.FileName)
		return nil
	})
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

// showPreview prints each difference once, under the nodes that have it, and returns the question to ask.
func (u *ui) showPreview(a *operator.Applying) (question string) {
	var texts []string
	names := map[string][]string{}
	question = "Apply it?"
	for _, t := range a.Nodes {
		text := describePreview(t.Preview)
		if names[text] == nil {
			texts = append(texts, text)
		}
		names[text] = append(names[text], t.Name)
		if len(t.Preview.Irreversible) > 0 {
			question = "Apply it, though not all of it can be undone?"
		}
	}
	for _, text := range texts {
		fmt.Fprintf(u.stdout, "%s:\n%s", strings.Join(names[text], ", "), text)
	}
	if len(a.Silent) > 0 {
		fmt.Fprintf(u.stdout, "%s:\n  does not answer, and catches up when it returns\n", strings.Join(a.Silent, ", "))
	}
	return question
}

func describePreview(p protocol.Preview) string {
	var text strings.Builder
	each := func(lead string, lines ...string) {
		for _, line := range lines {
			fmt.Fprintf(&text, "  %s%s\n", lead, line)
		}
	}
	if p.Empty() {
		each("nothing to change", "")
	}
	for _, f := range p.Files {
		each(string(f.What)+" ", f.Path)
		each("    ", f.Lines...)
	}
	each("in the cluster, ", p.Cluster...)
	if p.Reboot {
		each("drains and reboots", "")
	} else if len(p.Restarts) > 0 && !p.Empty() {
		each("restarts ", strings.Join(p.Restarts, ", "))
	}
	each("cannot undo ", p.Irreversible...)
	each("warning: ", p.Warnings...)
	return text.String()
}

func upgradeCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "upgrade VERSION",
		Long: `Move every node to a newer k3s, servers first.

Rancher's system-upgrade-controller does the work, and is installed if the cluster
has none. The nodes must be able to pull its images. Ctrl-C only stops the watching.`,
		Example: "  prole-image upgrade v1.36.4+k3s1",
	}
	yes := cmd.Flags().BoolP("yes", "y", false, "upgrade without asking")
	how := rollingFlags(cmd, ui, 15*time.Minute, "fail when no node has moved for this long")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		version, err := k3srelease.ParseVersion(args[0])
		if err != nil {
			return hint.Usage(err)
		}
		server, err := op.Server(ctx)
		if err != nil {
			return err
		}
		if !how.Force {
			if err := op.MayUpgrade(ctx, server.Holder.ClusterID, version.String()); err != nil {
				return err
			}
		}
		dryRun := protocol.Upgrade{Version: version.String(), DryRun: true}
		plan, err := protocol.StartUpgrade.Call(ctx, op.Credential, server, dryRun)
		if err != nil {
			return err
		}
		ui.say("Every node of cluster %.12s will move to %s, from which there is no way back.", server.Holder.ClusterID,
			version)
		if plan.Installs != "" {
			ui.say("%s will be installed in the namespace %s, with the rights of cluster-admin.",
				plan.Installs, plan.Namespace)
		}
		if err := ui.consent(ctx, *yes, "Upgrade it?"); err != nil {
			return err
		}
		if err := op.Upgrade(ctx, server, version.String(), *how); err != nil {
			return err
		}
		fmt.Fprintf(ui.stdout, "Every node runs %s.\n", version)
		ui.pin(op, server.Holder.ClusterID)
		ui.next("set k3s.version to %s in the config, so that new machines need not fetch it", version)
		return nil
	})
}
