//go:build linux

package firstboot

import (
	"context"
	"fmt"
	"maps"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	// maxSkew is how far apart two clocks may be and still agree.
	maxSkew = 30 * time.Second
	// clockRecord is how often a member notes the time on its data disk.
	clockRecord = time.Hour
	// lostInReboot is the most that a board without an RTC falls behind by a reboot.
	lostInReboot = 2 * clockRecord
	// longestOff is the most that a member is believed to have been switched off, on one server's time alone.
	longestOff = 365 * 24 * time.Hour
	// heardFor is how long a server's time counts as evidence.
	heardFor = 15 * time.Minute
)

// rtcReset is later than any date that an RTC with a flat battery starts from.
var rtcReset = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// clockState is what the node knows about its clock in this boot.
type clockState struct {
	begun, hasRTC bool
	source        protocol.ClockSource
	// confirmed is set once the clock has agreed with one that an RTC or NTP keeps.
	confirmed bool
	// heard holds, by name, the servers' clocks that an RTC or NTP keeps.
	heard map[string]reading
	// skew is the warning about the last server heard.
	skew error
}

// reading is a server's time, and this machine's when it was heard.
type reading struct{ theirs, ours time.Time }

func agree(a, b time.Time) bool { return a.Sub(b).Abs() < maxSkew }

// setClock gives a board without a clock a plausible time. It does so once, so that a later correction stands.
func (n *node) setClock(context.Context) error {
	c := &n.clock
	if !c.begun {
		// An RTC may be in local time, and a kernel may not have read it.
		rtc := n.RTC()
		c.hasRTC = rtc.After(rtcReset) && rtc.After(n.manifest.Epoch) && rtc.Sub(n.Now()).Abs() < 24*time.Hour
	}
	switch {
	case n.Synchronized():
		c.source = protocol.ClockNTP
	case c.hasRTC || c.source != "":
		c.source = protocol.ClockRTC
	}
	if !c.begun {
		for _, passed := range []time.Time{n.manifest.Epoch, n.store.Time()} {
			if err := n.clockAtLeast(passed); err != nil {
				return err
			}
		}
	}
	c.begun = true
	if n.member != nil && n.Now().Sub(n.store.Time()).Abs() > clockRecord {
		_ = n.store.SaveTime(n.Now()) // a full disk is reported by its own step
	}
	return nil
}

// clockAtLeast moves a clock that nothing keeps up to a time that has passed.
func (n *node) clockAtLeast(passed time.Time) error {
	if n.clock.source != "" || n.clock.confirmed || !n.Now().Before(passed) {
		return nil
	}
	return n.stepClock(passed)
}

// hearTime follows a proven server's clock where that is more likely to be right than this one.
func (n *node) hearTime(server protocol.Peer, theirs time.Time) error {
	c, now, kept := &n.clock, n.Now(), server.Hello.Clock != ""
	maps.DeleteFunc(c.heard, func(name string, r reading) bool {
		return name == server.Holder.Name || now.Sub(r.ours).Abs() > heardFor
	})
	if kept {
		if c.heard == nil {
			c.heard = map[string]reading{}
		}
		c.heard[server.Holder.Name] = reading{theirs, now}
	}
	c.skew = nil
	switch {
	case agree(theirs, now):
	case n.mayFollow(server.Hello.Clock, theirs):
		if err := n.stepClock(theirs); err != nil {
			return err
		}
	case theirs.Sub(now).Abs() > lostInReboot:
		c.skew = reason.ClockSkew.Errorf("The server is %s.", server.Holder.Name)
		return nil
	default:
		return nil
	}
	c.confirmed = c.confirmed || kept
	return nil
}

func (n *node) mayFollow(source protocol.ClockSource, theirs time.Time) bool {
	c, ahead := &n.clock, theirs.Sub(n.Now())
	switch {
	case c.source == protocol.ClockNTP, theirs.Before(n.manifest.Epoch):
		return false
	case source == protocol.ClockNTP, n.outvoted(theirs):
		return true
	// From here on it is one clock against another. Servers follow only forwards, or two would swap times for ever.
	case c.source == protocol.ClockRTC, ahead < 0 && n.isServer():
		return false
	case c.confirmed:
		return ahead.Abs() <= lostInReboot
	}
	return ahead <= longestOff || n.member == nil
}

// outvoted reports whether at least two servers have the other time, and more than have this machine's.
func (n *node) outvoted(theirs time.Time) bool {
	now, against, with := n.Now(), 0, 0
	if n.isServer() && n.clock.source != "" {
		with++
	}
	for _, r := range n.clock.heard {
		switch t := r.theirs.Add(now.Sub(r.ours)); {
		case agree(t, theirs):
			against++
		case agree(t, now):
			with++
		}
	}
	return against >= 2 && against > with
}

func (n *node) stepClock(t time.Time) error {
	before := n.Now()
	if err := n.SetClock(t); err != nil {
		return fmt.Errorf("set the clock: %w", err)
	}
	n.clock.heard = nil
	if after := n.Now(); after.Round(0).Sub(before.Round(0)).Abs() > time.Second {
		n.Log.Info("set the clock", "from", before.UTC().Format(time.RFC3339), "to", after.UTC().Format(time.RFC3339))
	}
	return nil
}
