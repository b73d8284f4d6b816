//go:build linux

package firstboot

import (
	"context"
	"fmt"
	"time"
)

const (
	// maxSkew is how far the clock may be from a server's before it is set.
	maxSkew = 30 * time.Second
	// clockRecord is how often a member notes the time on its data disk.
	clockRecord = time.Hour
)

// floor is the latest time that is known to have passed.
func (n *node) floor() time.Time {
	if saved := n.store.Time(); saved.After(n.manifest.Epoch) {
		return saved
	}
	return n.manifest.Epoch
}

// setClock gives a board without a clock a plausible time.
func (n *node) setClock(context.Context) error {
	if floor := n.floor(); n.Now().Before(floor) {
		if err := n.stepClock(floor); err != nil {
			return err
		}
	}
	if n.member != nil && n.Now().Sub(n.store.Time()) > clockRecord {
		_ = n.store.SaveTime(n.Now()) // a full disk is reported by its own step
	}
	return nil
}

// takeTime follows a proven server's clock. Servers follow each other only forwards.
func (n *node) takeTime(server time.Time) error {
	ahead := server.Sub(n.Now())
	if ahead.Abs() < maxSkew || ahead < 0 && n.isServer() || server.Before(n.floor()) {
		return nil
	}
	return n.stepClock(server)
}

func (n *node) stepClock(t time.Time) error {
	before := n.Now()
	if err := n.SetClock(t); err != nil {
		return fmt.Errorf("set the clock: %w", err)
	}
	if after := n.Now(); after.Round(0).Sub(before.Round(0)).Abs() > time.Second {
		n.Log.Info("set the clock", "from", before.UTC().Format(time.RFC3339), "to", after.UTC().Format(time.RFC3339))
	}
	return nil
}
