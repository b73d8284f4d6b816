// Package imagebuild turns a base image and a config into the image of a node.
// It needs no root, loop device or container, and never changes the base.
package imagebuild

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/image/base"
	"github.com/prole-image/prole-image/internal/image/disk"
	"github.com/prole-image/prole-image/internal/image/output"
	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/provision/bundle"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Options says what to build.
type Options struct {
	Project *project.Project
	Board   boards.Board
	Role    config.Role
	// Base is a name, a file, a URL or BaseDebian. Empty means the board's default.
	Base string
	// K3s is a version, a channel, a file or K3sAtBoot. Empty means the config's version.
	K3s    string
	Output string
	// Epoch is the image's time. Zero means the lock's.
	Epoch time.Time
	// Update resolves every download afresh, whatever the lock pins.
	Update bool
	// DryRun stops at the plan. Only the cache is written.
	DryRun bool

	Client *download.Client
	Cache  *download.Cache
	// Log receives a line for each stage. Progress may be nil. Several goroutines use both at once.
	Log      io.Writer
	Progress download.Progress
}

// Result is what a build did, or in a dry run would do.
type Result struct {
	Changes  []plan.Change
	Warnings []string
}

// Build writes the image. The output appears whole or not at all, and a failed
// build leaves an older output as it was.
func Build(ctx context.Context, o Options) (*Result, error) {
	b := &build{Options: o, cfg: o.Project.Config}
	return b.run(ctx, []step{
		{run: b.checkOptions},
		{run: b.createOutput, writes: true},
		{run: b.renderAddons},
		{run: b.fetchBase},
		{run: b.startPrograms},
		{run: b.openImage},
		{run: b.inspectBase},
		{run: b.awaitPrograms},
		{run: b.loadPrograms},
		{run: b.saveProject, writes: true},
		{run: b.plan},
		{run: b.write, writes: true},
		{run: b.verify, writes: true},
		{run: b.rename, writes: true},
	})
}

type step struct {
	run func(context.Context) error
	// writes marks a step that a dry run leaves out.
	writes bool
}

func (b *build) run(ctx context.Context, steps []step) (*Result, error) {
	defer b.close()
	for _, step := range steps {
		if step.writes && b.DryRun {
			continue
		}
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if err := step.run(ctx); err != nil {
			return nil, err
		}
	}
	return &b.Result, nil
}

// build is what the steps hand on to each other.
type build struct {
	Options
	Result
	cfg *config.Config

	base  *base.Base
	out   *output.Output // nil in a dry run
	image *disk.Image
	arch  string

	downloads
	early      *headStart // nil until startPrograms
	nodeBinary []byte
	// These are nil for an image without Tailscale, or without add-ons.
	tailscaleFiles, addons []plan.Change
}

func (b *build) close() {
	if b.early != nil {
		b.early.stop()
	}
	if b.out != nil {
		b.out.Discard()
	}
	if b.base != nil {
		_ = b.base.Close()
	}
}

// Bundle writes what `prole-firstboot install` needs to make a running machine a node.
// It has no base, so arch names the machine's userland; "" is the board's default.
func Bundle(ctx context.Context, o Options, arch string) (*Result, error) {
	b := &build{Options: o, cfg: o.Project.Config, arch: cmp.Or(arch, o.Board.Arch)}
	if !o.Board.Runs(b.arch) {
		return nil, hint.Usage(hint.With(fmt.Errorf("%s does not run %s", o.Board.Name, b.arch),
			"use %s", strings.Join(o.Board.Arches, " or ")))
	}
	return b.run(ctx, []step{
		{run: b.checkOptions},
		{run: b.renderAddons},
		{run: b.fetchPrograms},
		{run: b.loadPrograms},
		{run: b.saveProject, writes: true},
		{run: b.writeBundle, writes: true},
	})
}

func (b *build) writeBundle(ctx context.Context) error {
	spec, err := b.spec(ctx)
	if err != nil {
		return err
	}
	f, err := atomicfile.Create(b.Output, 0o600)
	if err != nil {
		return err
	}
	defer f.Discard()
	if err := bundle.Write(f, spec); err != nil {
		return fmt.Errorf("write %s: %w", b.Output, err)
	}
	return f.Commit()
}
