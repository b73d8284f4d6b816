//go:build linux

package sim

import (
	"context"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/operator"
)

// Recover is `recover NODE --yes`.
func (l *Laptop) Recover(m *Machine) error {
	return l.Do("recover "+m.Name, func(ctx context.Context, op *operator.Operator) error {
		r, err := op.PlanRecovery(ctx, m.Name)
		if err != nil {
			return err
		}
		l.w.noteRestore(r.Target.Holder.ClusterID)
		if err := op.Recover(ctx, r); err != nil {
			return err
		}
		return op.AwaitRecovered(ctx, r, commandTimeout)
	})
}

// loseAndRecover is a step of the histories: most of the other servers die, and come back after the recovery.
func loseAndRecover(op *Laptop, m *Machine, d dice) error {
	dead := slices.DeleteFunc(op.w.servers(), func(other *Machine) bool { return other == m || d.oneIn(5) })
	each(dead, (*Machine).PowerCut)
	defer each(dead, (*Machine).PowerOn)
	time.Sleep(30*time.Second + d.upTo(time.Minute))
	return op.Recover(m)
}
