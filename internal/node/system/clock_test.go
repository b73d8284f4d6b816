//go:build linux

package system

import (
	"cmp"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func day(n int) time.Time { return time.Date(2027, 1, 1+n, 0, 0, 0, 0, time.UTC) }

// clockedNode is a member whose image was built on day 0.
type clockedNode struct {
	*nodetest.Machine
	t     *testing.T
	clock *Clock
}

// newClockedNode takes no role for a machine that has not enrolled.
func newClockedNode(t *testing.T, role config.Role) *clockedNode {
	n := &clockedNode{Machine: nodetest.New(t), t: t}
	if role != "" {
		n.Enrol(role, state.Member{})
	}
	return n
}

// boot starts the machine with its RTC at a time. The zero time stands for no RTC.
func (n *clockedNode) boot(rtc time.Time) {
	n.Time, n.RTC = cmp.Or(rtc, time.Unix(0, 0)), func() time.Time { return rtc }
	n.clock = NewClock(n.Host, n.State())
	n.clock.state.Manifest.Epoch = day(0)
	n.pass()
}

func (n *clockedNode) pass() {
	if err := cmp.Or(n.clock.state.Load(), n.clock.Set(n.t.Context())); err != nil {
		n.t.Fatal(err)
	}
}

func (n *clockedNode) hear(name string, source protocol.ClockSource, at time.Time) {
	var server protocol.Peer
	server.Holder.Name, server.Hello.Clock = name, source
	if err := n.clock.Hear(server, at); err != nil {
		n.t.Fatal(err)
	}
	n.pass()
}

func (n *clockedNode) want(after string, want time.Time, warning bool) {
	n.t.Helper()
	if !n.Time.Equal(want) || reason.Is(n.clock.skew, reason.ClockSkew) != warning {
		n.t.Errorf("after %s the time is %v, want %v; the warning is: %v", after, n.Time, want, n.clock.skew)
	}
}

func TestBoardWithoutAClockGetsAPlausibleTime(t *testing.T) {
	n := newClockedNode(t, "")
	n.boot(time.Time{})
	n.want("a first boot", day(0), false)
	n.hear("a", protocol.ClockRTC, day(1000))
	n.want("enrolling from an old image", day(1000), false)
	n.Enrol(config.RoleAgent, state.Member{})
	n.pass()
	n.boot(time.Time{})
	n.want("a reboot", day(1000), false)
	n.hear("a", "", day(1030))
	n.want("a month without power", day(1030), false)
	n.boot(time.Date(2010, 1, 1, 0, 0, 0, 0, time.UTC))
	n.want("a boot with a flat battery", day(1030), false)
	n.hear("a", protocol.ClockRTC, day(-1))
	n.want("a server from before the image", day(1030), true)
}

func TestOneWrongClockMovesNobody(t *testing.T) {
	for _, role := range []config.Role{config.RoleAgent, config.RoleServer} {
		for _, wrong := range []time.Time{day(3000), day(130), day(70)} {
			n := newClockedNode(t, role)
			n.boot(day(100))
			n.hear("a", protocol.ClockRTC, wrong)
			n.hear("a", protocol.ClockRTC, wrong)
			n.want("one wrong server, with an RTC here", day(100), true)

			n.boot(time.Time{})
			n.hear("b", protocol.ClockRTC, day(100))
			n.hear("a", protocol.ClockRTC, wrong)
			n.want("one wrong server, with no RTC here", day(100), true)
		}
		n := newClockedNode(t, role)
		n.boot(day(100))
		n.boot(time.Time{})
		n.hear("a", protocol.ClockRTC, day(3000))
		n.want("a boot beside a server that is years ahead", day(100), true)

		// Two boards that have only their records are no evidence against an RTC.
		n.boot(day(100))
		n.hear("a", "", day(99))
		n.hear("b", "", day(99))
		n.want("a power cut of a day", day(100), true)
	}
}

func TestWrongClockIsCorrectedByOthers(t *testing.T) {
	for _, wrong := range []time.Time{day(3000), day(1)} {
		n := newClockedNode(t, config.RoleServer)
		n.boot(wrong)
		n.hear("a", protocol.ClockRTC, day(100))
		n.want("one server", wrong, true)
		n.hear("b", protocol.ClockRTC, day(100))
		n.want("two servers that agree", day(100), false)

		n.boot(wrong)
		n.hear("a", protocol.ClockNTP, day(100))
		n.want("a server that has NTP", day(100), false)
	}
}

func TestCorrectedClockStaysCorrected(t *testing.T) {
	n := newClockedNode(t, config.RoleServer)
	n.boot(day(3000))
	n.boot(day(100))
	n.want("setting the RTC", day(100), false)
	n.boot(time.Time{})
	n.want("losing the RTC afterwards", day(100), false)

	n.boot(day(3000))
	n.boot(time.Time{})
	n.Time = day(101)
	n.pass()
	n.want("setting a board by hand", day(101), false)
	n.boot(time.Time{})
	n.want("its reboot", day(101), false)

	// The first release left agents with such a record.
	n = newClockedNode(t, config.RoleAgent)
	n.boot(day(3000))
	n.boot(time.Time{})
	n.hear("a", "", day(100))
	n.boot(time.Time{})
	n.want("hearing the corrected server", day(100), false)
}

func TestBackupMovesOnlyAnUnsetClockAndOnlyForwards(t *testing.T) {
	for _, tc := range []struct{ rtc, backup, want time.Time }{
		{day(100), day(50), day(100)}, {day(100), day(3000), day(100)},
		{time.Time{}, day(50), day(50)}, {time.Time{}, day(-5), day(0)},
	} {
		n := newClockedNode(t, "")
		n.boot(tc.rtc)
		if err := n.clock.AtLeast(tc.backup); err != nil {
			t.Fatal(err)
		}
		n.want("a restore", tc.want, false)
	}
}
