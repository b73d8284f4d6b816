//go:build linux

package report

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// The rhythm: one long flash, as many short ones as the reason's area has, then a pause. The firmware's own
// codes have no long flash, or more than one, but for one long and two short; so no area has the number 2.
// Where the LED is inverted, as on the Pi 5, the pause is the long flash and the short ones are as many.
const (
	long  = 1500 * time.Millisecond
	blink = 250 * time.Millisecond
	pause = 2 * time.Second
)

// led borrows a Pi's activity light while the node is blocked.
type led struct{ stop, stopped chan struct{} }

func (l *led) show(root string, s protocol.Status) {
	l.release()
	if s.State != protocol.StateBlocked {
		return
	}
	for _, name := range []string{"ACT", "led0"} {
		dir := filepath.Join(root, "/sys/class/leds", name)
		if triggers, err := os.ReadFile(filepath.Join(dir, "trigger")); err == nil {
			// The file lists all triggers, with the current one in brackets.
			_, current, _ := strings.Cut(string(triggers), "[")
			current, _, _ = strings.Cut(current, "]")
			l.stop, l.stopped = make(chan struct{}), make(chan struct{})
			go l.run(dir, current, int(s.Reason.Code.Reason().Area))
			return
		}
	}
}

func (l *led) release() {
	if l.stop != nil {
		close(l.stop)
		<-l.stopped
		l.stop = nil
	}
}

func (l *led) run(dir, trigger string, blinks int) {
	// A light is a courtesy.
	set := func(file, value string) { _ = os.WriteFile(filepath.Join(dir, file), []byte(value), 0) }
	defer close(l.stopped)
	defer set("trigger", trigger)
	set("trigger", "none")
	// The light is on for the even steps.
	steps := slices.Concat([]time.Duration{long}, slices.Repeat([]time.Duration{blink}, 2*blinks),
		[]time.Duration{pause})
	for i := 0; ; i = (i + 1) % len(steps) {
		set("brightness", strconv.Itoa(1-i%2))
		select {
		case <-l.stop:
			return
		case <-time.After(steps[i]):
		}
	}
}
