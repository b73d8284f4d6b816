package config

import (
	"testing"
	"time"
)

// A window that is taken opens in every week, for long enough.
func FuzzParseWindow(f *testing.F) {
	for _, seed := range []string{"Sat 03:00-05:00", "Sat,Sun 23:00 – 01:00", "Fri-Mon 00:00-24:00", "3:00-4:00"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		w, err := ParseWindow(text)
		if err != nil {
			return
		}
		for at := range 7 * 24 * time.Hour / shortestWindow {
			if w.Open(time.Unix(0, 0).Add(at*shortestWindow).UTC()) != "" {
				return
			}
		}
		t.Errorf("%q never opens", text)
	})
}
