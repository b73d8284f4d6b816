//go:build linux

package sim

import (
	"context"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// Move is `claim NODE DISK --move`. The new disk takes the old one's name.
func (l *Laptop) Move(m *Machine) error {
	return l.Do("claim --move "+m.Name, func(ctx context.Context, op *operator.Operator) error {
		p, err := op.Machine(ctx, m.Name)
		if err == nil {
			_, err = op.Move(ctx, p, protocol.Disk{Name: "sda"}, l.rolling())
		}
		return err
	})
}

func (d disks) Replacements(ctx context.Context) ([]protocol.Disk, error) { return d.Targets(ctx) }

// Replace stops the node for as long as Install does, and fails when that would.
func (d disks) Replace(ctx context.Context, _, _ string, quiesce func() error) (protocol.Moved, error) {
	return protocol.Moved{Device: "/dev/sda"}, d.Install(ctx, "", "", manifest.Boot{}, quiesce)
}
