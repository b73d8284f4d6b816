//go:build linux

package sim

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/operator"
)

// findings gives each as "node code". It passes over what is unknown, as a machine here has no /sys or /dev.
func findings(w *World) (got []string) {
	w.Must(w.Owner.Do("health", func(ctx context.Context, op *operator.Operator) error {
		report, err := op.Health(ctx)
		for _, f := range report.Findings {
			if !f.Unknown {
				got = append(got, fmt.Sprint(f.Node, " ", f.Code))
			}
		}
		return err
	}))
	return got
}

func wantFindings(w *World, want ...string) {
	if got := findings(w); !slices.Equal(got, want) {
		w.Failf("health finds %q, want %q", got, want)
	}
}

func TestHealthTellsAPowerCutFromAReboot(t *testing.T) {
	joined(t, 1, 1, func(w *World, all []*Machine) {
		m := all[1]
		wantFindings(w)
		w.Must(w.Owner.Apply(func(c *Config) { c.File++ }))
		w.Must(w.Owner.RebootAll())
		wantFindings(w)

		m.PowerCut()
		wantFindings(w, m.Name+" silent")
		m.PowerOn()
		w.Settle()
		wantFindings(w, m.Name+" unclean-boot")
		uptime := m.Path("/proc/uptime")
		w.Must(errors.Join(os.MkdirAll(filepath.Dir(uptime), 0o755), os.WriteFile(uptime, []byte("86500.5 1"), 0o644)))
		time.Sleep(time.Minute)
		wantFindings(w)

		m.SetDisk(ReadOnly)
		time.Sleep(time.Minute)
		wantFindings(w, m.Name+" data-disk-read-only")
		m.SetDisk(Healthy)
	})
}

func TestHealthFindsALateBackup(t *testing.T) {
	withBackups(t, func(w *World, all []*Machine, _ func() []string) {
		w.Sleep(3 * time.Minute)
		wantFindings(w)
		each(all[1:], (*Machine).PowerCut)
		w.Sleep(21 * time.Minute)
		got := findings(w)
		expect(w, slices.Contains(got, " backup-late"), "health finds backup-late, not only %q", got)
		each(all[1:], (*Machine).PowerOn)
	})
}
