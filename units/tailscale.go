package units

import (
	"net/netip"

	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Tailscaled has the name of Tailscale's own unit, so that it replaces one that the base has.
const Tailscaled = "tailscaled.service"

// TailscaledFile is where Tailscale puts that unit.
const TailscaledFile = dir + Tailscaled

// Tailscale installs the unit. With noLogs, the daemon uploads no log to Tailscale's servers.
func Tailscale(noLogs bool, pods netip.Prefix) []plan.Change {
	return []plan.Change{
		render(Tailscaled, "tailscaled.service.tmpl", struct {
			Marker, BindUnits, Program, State, Socket string
			NoLogs                                    bool
			Pods                                      netip.Prefix
		}{paths.DataMarker, bindUnits(), paths.Tailscaled, paths.TailscaleState, paths.TailscaleSocket, noLogs, pods}),
		plan.Remove(dir+"multi-user.target.wants/"+Tailscaled, "the node starts Tailscale"),
	}
}
