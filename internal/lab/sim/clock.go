//go:build linux

package sim

import (
	"time"
)

// Clock is what keeps a machine's time.
type Clock int

// The clocks. A board with none begins each boot at the date of its image.
const (
	NoClock Clock = iota
	RTC
	NTP
)

type clockState struct {
	source Clock
	// offset is how far the system's time is ahead of the true one, and rtcOffset the RTC's.
	offset, rtcOffset time.Duration
}

func (c *clockState) boot() {
	switch c.source {
	case NoClock:
		c.offset = time.Until(built)
	case RTC:
		c.offset = c.rtcOffset
	case NTP:
		c.offset = 0
	}
}

// Now is the machine's time of day.
func (m *Machine) Now() time.Time {
	m.w.mu.Lock()
	defer m.w.mu.Unlock()
	return time.Now().Add(m.clock.offset)
}

// SetClock gives the machine a clock that is ahead of the true time by offset, from now on. NTP is always right.
func (m *Machine) SetClock(source Clock, offset time.Duration) {
	if source == NTP {
		offset = 0
	}
	if offset != 0 {
		m.log("has a clock that is off by %v", offset)
	}
	m.set(func() { m.clock = clockState{source, offset, offset} })
	m.wake()
}

func (m *Machine) readRTC() time.Time {
	if c := m.get().clock; c.source == RTC {
		return time.Now().Add(c.rtcOffset)
	}
	return time.Time{}
}

// setSystemClock is the node's own change, which like the real one leaves NTP and the RTC alone.
func (m *Machine) setSystemClock(t time.Time) error {
	m.set(func() {
		if m.clock.source != NTP {
			m.clock.offset = time.Until(t)
		}
	})
	return nil
}
