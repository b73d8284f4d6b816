package config

import (
	"strings"
	"testing"
	"time"
)

func TestWindow(t *testing.T) {
	// 2027-01-02 is a Saturday. Each case is the day and time, and the day of the open window.
	for text, cases := range map[string][]string{
		"Sat 03:00-05:00":          {"02 02:59 ", "02 03:00 02", "02 04:59 02", "02 05:00 ", "03 04:00 "},
		"saturday, Mon 23:00-1:00": {"02 00:30 ", "02 23:00 02", "03 00:59 02", "03 23:30 ", "05 00:00 04"},
		"Fri-Mon 22:00-24:00":      {"01 22:00 01", "04 23:59 04", "05 00:00 ", "05 22:00 "},
		"Sun 00:00-24:00":          {"02 23:59 ", "03 00:00 03", "03 23:59 03", "04 00:00 "},
		"03:00 – 04:00":            {"02 03:30 02", "06 03:30 06", "06 15:30 "},
	} {
		w, err := ParseWindow(text)
		if err != nil {
			t.Fatalf("%s %v", text, err)
		}
		for _, c := range cases {
			now, err := time.ParseInLocation("2006-01-02 15:04", "2027-01-"+c[:8], time.FixedZone("", -8*3600))
			if got := strings.TrimPrefix(w.Open(now), "2027-01-"); err != nil || got != c[9:] {
				t.Errorf("%s at %s is the window of %q (%v)", text, c[:8], got, err)
			}
		}
	}
}

func TestUpdates(t *testing.T) {
	for text, want := range map[string]string{
		"updates: {window: Sat 03:00-05:00}":                            "UTC",
		"updates: {window: Sat 03:00-05:00}\ntimezone: Asia/Tokyo":      "Asia/Tokyo",
		"updates: {window: Sat 03:00-05:00, timezone: America/Chicago}": "America/Chicago",
		"updates: {window: Sat 03:00-05:00, timezone: Europe/Olso}":     "not a known time zone",
		"updates:":                           "is empty",
		"updates: {timezone: UTC}":           "window",
		"updates: {window: ''}":              "window",
		"updates: {window: Sat}":             "two times of day",
		"updates: {window: Sat 03:00-25:00}": "two times of day",
		"updates: {window: Sat 03:00-03:00}": "shorter than 30 minutes",
		"updates: {window: Sam 03:00-05:00}": `"Sam" for a day`,
	} {
		c, err := Parse([]byte("version: 1\n"+text+"\n"), "prole.yaml")
		if err == nil && c.Updates.Timezone != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: want %s, got %v", text, want, err)
		}
	}
}
