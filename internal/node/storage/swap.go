//go:build linux

package storage

import (
	"context"
	"errors"
	"fmt"

	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
)

// SwapOffCard turns off every swap area that is on an SD card, even with
// storage.allow-sd. Swap in zram or on a disk stays on.
func (m *Manager) SwapOffCard(ctx context.Context) error {
	sys, err := blockdev.Read(m.host.Root)
	if err != nil {
		return err
	}
	swaps, err := sys.Swaps()
	if err != nil {
		return err
	}
	var errs []error
	for _, swap := range swaps {
		if !isOn(swap.Leaves, blockdev.SD) {
			continue
		}
		m.host.Log.Info("turning off swap on the SD card", "path", swap.Path)
		if err := m.run(ctx, "swapoff", m.path(swap.Path)); err != nil {
			errs = append(errs, fmt.Errorf("turn off swap on %s: %w", swap.Path, err))
		}
	}
	return errors.Join(errs...)
}
