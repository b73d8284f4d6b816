//go:build linux

package trial

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// Boot is the one that a watch runs in.
type Boot struct {
	ID string
	// Cmdline is the kernel's, split into words.
	Cmdline []string
}

// Runs reports whether the change is in effect in this boot.
func (j *Journal) Runs(b Boot) bool {
	return !j.Reboot || b.ID != j.Boots[0] && (!j.OneBoot || slices.Contains(b.Cmdline, bootMark))
}

// Watch returns once the trial has an outcome, or with the reason to undo it now. Each boot has the whole timeout.
func (s Store) Watch(ctx context.Context, b Boot, now func() time.Time) (undoBecause string, _ error) {
	j, err := s.update(func(j *Journal) error {
		if !slices.Contains(j.Boots, b.ID) {
			j.Boots = append(j.Boots, b.ID)
		}
		return nil
	})
	switch rebooted := j != nil && b.ID != j.Boots[0]; {
	case !j.Open():
		return "", err
	case rebooted && j.State == Writing:
		return "the power failed while the files were written", nil
	case rebooted && !j.Runs(b):
		return "the machine did not stay up with the new kernel arguments", nil
	case len(j.Boots) > 2:
		return "the machine keeps rebooting", nil
	}
	for began := now(); now().Sub(began) < j.Timeout; {
		select {
		case <-ctx.Done():
			return "", nil
		case <-time.After(time.Second):
		}
		if j, err := s.Read(); !j.Open() {
			return "", err
		}
	}
	return fmt.Sprintf("the node was not healthy and in reach within %v", j.Timeout), nil
}
