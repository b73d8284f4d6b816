package imagebuild

import (
	"context"
	"errors"
	"fmt"

	"github.com/prole-image/prole-image/internal/image/tailscale"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// tailscalePrograms is zero for a config without Tailscale.
type tailscalePrograms struct {
	tailscale.Programs
	manifest *manifest.Tailscale
}

func (b *build) fetchTailscale(ctx context.Context) (err error) {
	cfg := b.cfg.Tailscale
	if cfg == nil {
		return nil
	}
	m, archive := &manifest.Tailscale{ControlURL: cfg.ControlURL}, cfg.Archive
	if archive == "" {
		if m.Version, archive, err = b.downloadTailscale(ctx); errors.Is(err, download.ErrUnreachable) {
			return hint.With(err, "check the network or the proxy; or name a local file in tailscale.archive")
		} else if err != nil {
			return err
		}
	}
	programs, err := tailscale.Unpack(archive, b.arch)
	if err != nil {
		return hint.With(fmt.Errorf("read Tailscale from %s: %w", archive, err),
			"name the static archive tailscale_VERSION_%s.tgz in tailscale.archive", b.arch)
	}
	b.tailscale = tailscalePrograms{programs, m}
	return nil
}

func (b *build) downloadTailscale(ctx context.Context) (version, archive string, err error) {
	if b.Update {
		b.Project.Lock.Tailscale.Asked = ""
	}
	version, file, err := tailscale.Pinned(ctx, b.Client, b.Project.Lock, b.cfg.Tailscale.Version, b.arch)
	if err != nil {
		return "", "", err
	}
	fmt.Fprintf(b.Log, "Using Tailscale %s\n", version)
	archive, _, err = b.Cache.Fetch(ctx, b.Client, file)
	return version, archive, err
}

func (b *build) tailscaleFiles() []plan.Change {
	if b.cfg.Tailscale == nil {
		return nil
	}
	return []plan.Change{
		{Op: plan.OpWrite, Path: paths.Tailscaled, Data: b.tailscale.Daemon, Mode: 0o755, Why: "Tailscale"},
		{Op: plan.OpWrite, Path: paths.Tailscale, Data: b.tailscale.Command, Mode: 0o755, Why: "Tailscale"},
	}
}

// TailscaleReport says which Tailscale an image has.
type TailscaleReport struct {
	// Version is empty for a local archive.
	Version    string `json:"version,omitempty"`
	ControlURL string `json:"control_url,omitempty"`
}

func tailscaleReport(t *manifest.Tailscale) *TailscaleReport {
	if t == nil {
		return nil
	}
	return &TailscaleReport{Version: t.Version, ControlURL: t.ControlURL}
}
