package cli

import (
	"testing"
	"time"
)

func TestParseSince(t *testing.T) {
	now := time.Date(2026, 5, 2, 12, 0, 0, 0, time.FixedZone("", 3600))
	const bad, day = 0, 24 * time.Hour
	for value, want := range map[string]time.Duration{
		"90s": 90 * time.Second, "-1h30m": 90 * time.Minute, "10 min ago": 10 * time.Minute, "1.5d": 36 * time.Hour,
		"2 weeks ago": 14 * day, "999999w": 36500 * day, "today": 12 * time.Hour, "yesterday": 36 * time.Hour,
		"11:30": 30 * time.Minute, "2026-05-01": 36 * time.Hour, "2026-05-01 12:00": day,
		"2026-05-02T10:00:00Z": time.Hour, "2026-05-02T10:00:00+0000": time.Hour,
		"": bad, "5": bad, "0s": bad, "2h x": bad, "3 moons": bad, "2026-13-01": bad, "--rotate": bad,
	} {
		at, ago, err := parseSince(value, now)
		if !at.IsZero() {
			ago = now.Sub(at)
		}
		if ago != want || (err != nil) != (want == bad) {
			t.Errorf("%q is %v ago (%v), want %v", value, ago, err, want)
		}
	}
}
