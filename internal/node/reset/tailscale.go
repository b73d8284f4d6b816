//go:build linux

package reset

import (
	"context"

	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/units"
)

// tailscaleFiles are those that came with the image. The auth key goes with the manifest.
func (j *job) tailscaleFiles() []place {
	return []place{j.whole(paths.Tailscale), j.whole(paths.Tailscaled), j.whole(units.TailscaledFile)}
}

func (p *planner) tailscale(context.Context) error {
	identity := p.onData(paths.TailscaleState)
	switch {
	case !p.hasTailscale:
	case p.Uninstall:
		p.note(&p.plan.Goes, "Tailscale, and any login that comes over it", p.tailscaleFiles()...)
		p.note(&p.plan.Goes, "the machine's identity on the tailnet, whose admin console will still list it", identity)
	default:
		p.note(&p.plan.Stays, "the machine's identity and address on the tailnet", identity)
	}
	return nil
}

// removeTailscale leaves alone a Tailscale that did not come with the image.
func (j *job) removeTailscale(ctx context.Context) error {
	if !j.hasTailscale {
		return nil
	}
	if j.hasSystemd() && j.exists(units.TailscaledFile) {
		if _, err := j.Run(ctx, "systemctl", "stop", units.Tailscaled); err != nil {
			return err
		}
	}
	return j.remove(ctx, append(j.tailscaleFiles(), j.onData(paths.TailscaleState))...)
}
