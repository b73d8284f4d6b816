//go:build linux

package reset

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/units"
)

func TestOnlyAnUninstallTakesOurTailscale(t *testing.T) {
	files := []string{
		paths.Tailscale, paths.Tailscaled, units.TailscaledFile, paths.TailscaleState + "/tailscaled.state",
	}
	forEveryOption(t, func(t *testing.T, opts Options) {
		for manifest, ours := range map[string]bool{"{version: 1, tailscale: {}}": true, "{version: 1}": false} {
			m := newMachine(t)
			m.put(paths.Manifest, manifest)
			m.write(files...)
			stopped := false
			m.Machine.Run = func(ctx context.Context, name string, args ...string) ([]byte, error) {
				stopped = stopped || slices.Equal(args, []string{"stop", units.Tailscaled})
				return m.run(ctx, name, args...)
			}
			plan, err := m.Plan(t.Context(), opts)
			m.must(err)
			m.reset(opts)

			goes := ours && opts.Uninstall
			said := strings.Contains(strings.Join(plan.Goes, "\n"), paths.TailscaleState)
			if stopped != goes || said != goes {
				t.Errorf("with %s, stopped is %v, and the plan:\n%s", manifest, stopped, plan)
			}
			if goes {
				m.gone(files...)
			} else {
				m.intact(files...)
			}
		}
	})
}
