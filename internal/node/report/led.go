//go:build linux

package report

import (
	"cmp"
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// The rhythm: one long flash, as many short ones as the reason's area has, then a pause. The firmware's own
// codes have no long flash, or more than one, but for one long and two short; so no area has the number 2.
// Where the LED is inverted, as on the Pi 5, the pause is the long flash and the short ones are as many.
const (
	long  = 1500 * time.Millisecond
	blink = 250 * time.Millisecond
	pause = 2 * time.Second
	// flicker is for `identify`. It is faster than any code, and has no pause.
	flicker = 100 * time.Millisecond
)

const (
	ledsDir = "/sys/class/leds"
	// savedLEDFile outlives a program that is killed, so that the next can give the LED back.
	savedLEDFile = paths.RunDir + "/led.json"
)

// ledNames are a Pi's activity light, and then the kernel's names for one on the front of a case.
var ledNames = []string{"ACT", "led0", "*:activity", "*:status", "*:heartbeat", "*:power"}

// led borrows a light while the node is blocked or identifies itself. Any goroutine may use it.
type led struct {
	mu sync.Mutex
	// area is that of the reason, and 0 unless the node is blocked.
	area        int
	identifying bool
	blinking    background
}

// savedLED is a light as it was before it was borrowed.
type savedLED struct{ Name, Trigger, Brightness string }

func (l *led) show(root string, s protocol.Status) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.area = 0
	if s.State == protocol.StateBlocked {
		l.area = int(s.Reason.Code.Reason().Area)
	}
	l.update(root)
}

// identify returns the name of the light that blinks, or "".
func (l *led) identify(root string, on bool) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.identifying = on
	return l.update(root)
}

func (l *led) update(root string) (name string) {
	l.blinking.stop()
	// The light is on for the even steps.
	var steps []time.Duration
	switch {
	case l.identifying:
		steps = []time.Duration{flicker, flicker}
	case l.area != 0:
		steps = slices.Concat([]time.Duration{long}, slices.Repeat([]time.Duration{blink}, 2*l.area),
			[]time.Duration{pause})
	default:
		giveBackLED(root)
		return ""
	}
	if name = readSavedLED(root).Name; name == "" {
		name = borrowLED(root)
	}
	if name == "" {
		return ""
	}
	most, _ := os.ReadFile(filepath.Join(root, ledsDir, name, "max_brightness"))
	on := cmp.Or(string(most), "1")
	l.blinking.start(func(ctx context.Context) {
		for i := 0; ctx.Err() == nil; i = (i + 1) % len(steps) {
			setLED(root, name, "brightness", []string{on, "0"}[i%2])
			sleep(ctx, steps[i])
		}
	})
	return name
}

// borrowLED returns the name of the first light that can be driven, or "".
func borrowLED(root string) string {
	for _, pattern := range ledNames {
		dirs, _ := filepath.Glob(filepath.Join(root, ledsDir, pattern)) // the patterns are well formed
		for _, dir := range dirs {
			triggers, triggerErr := os.ReadFile(filepath.Join(dir, "trigger"))
			brightness, _ := os.ReadFile(filepath.Join(dir, "brightness")) // it matters only without a trigger
			// The file lists all triggers, with the current one in brackets.
			_, current, _ := strings.Cut(string(triggers), "[")
			current, _, _ = strings.Cut(current, "]")
			saved := savedLED{filepath.Base(dir), current, string(brightness)}
			if triggerErr == nil && setLED(root, saved.Name, "trigger", "none") {
				data, _ := json.Marshal(saved) // plain data
				if _, err := atomicfile.Write(filepath.Join(root, savedLEDFile), data, 0o644); err == nil {
					return saved.Name
				}
				saved.restore(root)
			}
		}
	}
	return ""
}

func giveBackLED(root string) {
	if saved := readSavedLED(root); saved.Name != "" {
		saved.restore(root)
		_ = os.Remove(filepath.Join(root, savedLEDFile)) // giving it back twice does no harm
	}
}

// readSavedLED is zero unless a light is borrowed.
func readSavedLED(root string) (saved savedLED) {
	data, _ := os.ReadFile(filepath.Join(root, savedLEDFile))
	_ = json.Unmarshal(data, &saved)
	return saved
}

func (s savedLED) restore(root string) {
	// In this order, since a brightness of 0 takes a trigger off.
	setLED(root, s.Name, "brightness", s.Brightness)
	setLED(root, s.Name, "trigger", s.Trigger)
}

func setLED(root, name, file, value string) (ok bool) {
	return os.WriteFile(filepath.Join(root, ledsDir, name, file), []byte(value), 0) == nil
}
