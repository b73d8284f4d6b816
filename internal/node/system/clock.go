//go:build linux

package system

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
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

// Clock is what the node knows about its own in this boot.
type Clock struct {
	host  host.Host
	state *state.Node

	begun, hasRTC bool
	source        protocol.ClockSource
	// confirmed is set once the clock has agreed with one that an RTC or NTP keeps.
	confirmed bool
	// heard holds, by name, the servers' clocks that an RTC or NTP keeps.
	heard map[string]reading
	// skew is the warning about the last server heard.
	skew error
}

// reading is a server's time, and the monotonic one at which it was heard.
type reading struct{ theirs, at time.Time }

// NewClock has not looked at the RTC yet.
func NewClock(h host.Host, s *state.Node) *Clock {
	return &Clock{host: h, state: s, heard: map[string]reading{}}
}

// Source is what keeps the time, if anything does.
func (c *Clock) Source() protocol.ClockSource { return c.source }

// Kept reports whether an RTC or NTP keeps this clock, or one that it has agreed with.
func (c *Clock) Kept() bool { return c.source != "" || c.confirmed }

// Warning tells of a server whose clock is far from this one.
func (c *Clock) Warning() error { return c.skew }

// Findings name the servers that do not agree with this clock, by too little for a Warning.
func (c *Clock) Findings() (found []protocol.Finding) {
	for _, name := range slices.Sorted(maps.Keys(c.heard)) {
		r := c.heard[name]
		if since := c.host.Since(r.at); c.skew == nil && since < heardFor && !agree(r.theirs.Add(since), c.host.Now()) {
			found = append(found, protocol.Wrong(reason.ClockSkew, "The server is %s.", name))
		}
	}
	return found
}

func agree(a, b time.Time) bool { return a.Sub(b).Abs() < protocol.MaxSkew }

// Set gives a board without a clock a plausible time. It does so once, so that a later correction stands.
func (c *Clock) Set(context.Context) error {
	if !c.begun {
		// An RTC may be in local time, and a kernel may not have read it.
		rtc := c.host.RTC()
		c.hasRTC = rtc.After(rtcReset) && rtc.After(c.state.Manifest.Epoch) &&
			rtc.Sub(c.host.Now()).Abs() < 24*time.Hour
	}
	switch {
	case c.host.Synchronized():
		c.source = protocol.ClockNTP
	case c.hasRTC || c.source != "":
		c.source = protocol.ClockRTC
	}
	if !c.begun {
		for _, passed := range []time.Time{c.state.Manifest.Epoch, c.state.Store.Time()} {
			if err := c.AtLeast(passed); err != nil {
				return err
			}
		}
	}
	c.begun = true
	if c.state.Enrolled() && c.host.Now().Sub(c.state.Store.Time()).Abs() > clockRecord {
		_ = c.state.Store.SaveTime(c.host.Now()) // a full disk is reported by its own step
	}
	return nil
}

// AtLeast moves a clock that nothing keeps up to a time that has passed.
func (c *Clock) AtLeast(passed time.Time) error {
	if c.Kept() || !c.host.Now().Before(passed) {
		return nil
	}
	return c.step(passed)
}

// Hear follows a proven server's clock where that is more likely to be right than this one.
func (c *Clock) Hear(server protocol.Peer, theirs time.Time) error {
	now, kept := c.host.Now(), server.Hello.Clock != ""
	maps.DeleteFunc(c.heard, func(name string, r reading) bool {
		return name == server.Holder.Name || c.host.Since(r.at) > heardFor
	})
	if kept {
		c.heard[server.Holder.Name] = reading{theirs, c.host.Monotonic()}
	}
	c.skew = nil
	switch {
	case agree(theirs, now):
	case c.mayFollow(server.Hello.Clock, theirs):
		if err := c.step(theirs); err != nil {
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

func (c *Clock) mayFollow(source protocol.ClockSource, theirs time.Time) bool {
	ahead := theirs.Sub(c.host.Now())
	switch {
	case c.source == protocol.ClockNTP, theirs.Before(c.state.Manifest.Epoch):
		return false
	case source == protocol.ClockNTP, c.outvoted(theirs):
		return true
	// From here on it is one clock against another. Servers follow only forwards, or two would swap for ever.
	case c.source == protocol.ClockRTC, ahead < 0 && c.state.IsServer():
		return false
	case c.confirmed:
		return ahead.Abs() <= lostInReboot
	}
	return ahead <= longestOff || !c.state.Enrolled()
}

// outvoted reports whether at least two servers have the other time, and more than have this machine's.
func (c *Clock) outvoted(theirs time.Time) bool {
	now, against, with := c.host.Now(), 0, 0
	if c.state.IsServer() && c.source != "" {
		with++
	}
	for _, r := range c.heard {
		switch t := r.theirs.Add(c.host.Since(r.at)); {
		case agree(t, theirs):
			against++
		case agree(t, now):
			with++
		}
	}
	return against >= 2 && against > with
}

func (c *Clock) step(t time.Time) error {
	before := c.host.Now()
	if err := c.host.SetClock(t); err != nil {
		return fmt.Errorf("set the clock: %w", err)
	}
	clear(c.heard)
	if after := c.host.Now(); after.Round(0).Sub(before.Round(0)).Abs() > time.Second {
		c.host.Log.Info("set the clock",
			"from", before.UTC().Format(time.RFC3339), "to", after.UTC().Format(time.RFC3339))
	}
	return nil
}
