package imagebuild

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/bundle"
)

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
		{run: b.fetchTailscale},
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
