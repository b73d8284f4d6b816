//go:build linux

package sim

import (
	"fmt"
	"slices"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	auto   = config.RoleAuto
	server = config.RoleServer
	agent  = config.RoleAgent
)

// joined runs a case on a cluster of so many servers, and after them of agents, once all have joined.
func joined(t *testing.T, servers, agents int, script func(*World, []*Machine)) {
	t.Helper()
	t.Parallel()
	Run(t, Setup{Config: Config{Servers: servers}}, func(w *World) {
		roles := slices.Concat(slices.Repeat([]config.Role{auto}, servers), slices.Repeat([]config.Role{agent}, agents))
		all := w.Start(roles...)
		w.AwaitJoined(all...)
		script(w, all)
		w.Settle()
	})
}

func TestEveryCommandWorksOnAHealthyCluster(t *testing.T) {
	for _, servers := range []int{1, 3} {
		t.Run(fmt.Sprint(servers, " servers"), func(t *testing.T) {
			joined(t, servers, 2, func(w *World, all []*Machine) {
				op, last := w.Owner, all[len(all)-1]
				w.Must(op.Apply(func(c *Config) { c.File++ }))
				w.Must(op.Apply(func(c *Config) { c.Setting++ }))
				if op.ApplyBad() == nil {
					w.Failf("a change that ends k3s is confirmed")
				}
				w.Settle()
				w.Must(op.RebootAll())
				w.Must(op.RotateToken())
				w.Must(op.Install(all[0]))
				saved, err := op.Backup()
				w.Must(err)
				w.Must(op.Restore(saved, all[0]))
				w.Settle()
				w.Must(op.Remove(last))
				w.AwaitBlocked(last, reason.Removed)
				w.Must(op.Approve(last))
				w.AwaitJoined(all...)
			})
		})
	}
}
