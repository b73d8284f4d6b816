package imagebuild

import (
	"context"
	"fmt"

	"github.com/prole-image/prole-image/internal/image/tailscale"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

func (b *build) fetchTailscale(ctx context.Context) (err error) {
	cfg := b.cfg.Tailscale
	if cfg == nil {
		return nil
	}
	m, archive := &manifest.Tailscale{ControlURL: cfg.ControlURL}, cfg.Archive
	if archive == "" {
		m.Version, archive, err = b.downloadTailscale(ctx)
		if err != nil {
			return download.Instead(err, "name a local file in tailscale.archive")
		}
	}
	programs, err := tailscale.Unpack(archive, b.arch)
	if err != nil {
		return hint.With(fmt.Errorf("read Tailscale from %s: %w", archive, err),
			"name the static archive tailscale_VERSION_%s.tgz in tailscale.archive", b.arch)
	}
	b.tailscale, b.tailscaleFiles = m, []plan.Change{
		{Op: plan.OpWrite, Path: paths.Tailscaled, Data: programs.Daemon, Mode: 0o755, Why: "Tailscale"},
		{Op: plan.OpWrite, Path: paths.Tailscale, Data: programs.Command, Mode: 0o755, Why: "Tailscale"},
	}
	return nil
}

func (b *build) downloadTailscale(ctx context.Context) (version, archive string, err error) {
	if b.Update {
		b.Project.Lock.Tailscale.Asked = ""
	}
	file, err := tailscale.Pinned(ctx, b.Client, b.Project.Lock, b.cfg.Tailscale.Version, b.arch)
	if err != nil {
		return "", "", err
	}
	version = b.Project.Lock.Tailscale.Version
	fmt.Fprintf(b.Log, "Using Tailscale %s\n", version)
	archive, _, err = b.Cache.Fetch(ctx, b.Client, file)
	return version, archive, err
}

// TailscaleReport says which Tailscale an image has.
type TailscaleReport struct {
	// Version is empty for a local archive.
	Version    string `json:"version,omitempty"`
	ControlURL string `json:"control_url,omitempty"`
}
