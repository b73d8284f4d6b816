//go:build linux

package report

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const act = ledsDir + "/ACT/"

func newPi(t *testing.T) *machine {
	return newMachine(t, map[string]string{
		act + "trigger": "none [mmc0] timer", act + "brightness": "0\n",
		"/sys/class/tty/console/active": "tty0\n", "/dev/tty0": "",
	})
}

// rhythm looks at the LED after each of n pauses.
func (m *machine) rhythm(n int, every time.Duration) (seen string) {
	for time.Sleep(every / 2); len(seen) < n; time.Sleep(every) {
		synctest.Wait()
		seen += m.read(act + "brightness")
	}
	return seen
}

func (m *machine) wantTrigger(when, want string) {
	m.t.Helper()
	synctest.Wait()
	if got := m.read(act + "trigger"); got != want {
		m.t.Errorf("%s, the trigger is %q, want %q", when, got, want)
	}
}

func TestIdentifyLastsAMinuteFromTheLatestCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newPi(t)
		if got := m.Identify("pi1\x1b[2J"); got != (protocol.Identified{LED: "ACT", Console: true}) {
			t.Errorf("it answers %+v", got)
		}
		if seen := m.rhythm(8, flicker); seen != "10101010" {
			t.Errorf("the rhythm is %s", seen)
		}
		if got := m.read("/dev/tty0"); !strings.Contains(got, "prole: this is pi1?[2J (60 s)") {
			t.Errorf("the console has %q", got)
		}
		time.Sleep(30 * time.Second)
		m.Identify("pi1")
		time.Sleep(time.Minute - time.Millisecond)
		m.wantTrigger("just before the end", "none")
		time.Sleep(time.Millisecond)
		m.wantTrigger("after a minute", "mmc0")
	})
}

func TestIdentifyInterruptsTheCodeOfABlock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newPi(t)
		m.Identify("pi1")
		m.Show(status(protocol.StateBlocked, &reason.Blocked{Code: reason.DataOnSD}))
		during := m.rhythm(4, flicker)
		time.Sleep(time.Minute - 4*flicker - flicker/2)
		if after := m.rhythm(12, blink); during != "1010" || after != "111111010101" {
			t.Errorf("the rhythm is %s, and after a minute %s", during, after)
		}
		m.Identify("pi1")
		m.Close()
		m.wantTrigger("when the program has stopped", "mmc0")
		m.Identify("pi1")
		m.wantTrigger("after a call that comes too late", "mmc0")
	})
}

func TestTheNextProgramGivesTheLEDBack(t *testing.T) {
	const power = ledsDir + "/tpacpi::power/"
	m := newMachine(t, map[string]string{power + "trigger": "[none] timer", power + "brightness": "255\n"})
	m.Identify("pc1")
	m.led.blinking.stop() // killed
	next := Reporter{Root: m.Root, Log: m.Log, Notify: m.Notify}
	next.Show(status(protocol.StateStarting, nil))
	if got := m.read(power + "brightness"); got != "255\n" {
		t.Errorf("the brightness is %q", got)
	}
}

func TestIdentifyClaimsNothingThatItCannotDo(t *testing.T) {
	m := newMachine(t, map[string]string{
		ledsDir + "/input1::capslock/trigger": "[kbd-capslock]", act + "trigger/unreadable": "",
		"/sys/class/tty/console/active": "ttyS0\n",
	})
	if got := m.Identify("pc1"); got != (protocol.Identified{}) {
		t.Errorf("it answers %+v", got)
	}
}
