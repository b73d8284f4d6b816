package config

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// Updates has the nodes update their OS packages by themselves.
type Updates struct {
	Window   string `yaml:"window" need:"true" doc:"When updates and their reboots may begin, such as Sat 03:00-05:00, Mon-Fri 23:00-01:00 or 03:00-04:00."`
	Timezone string `yaml:"timezone,omitempty" is:"timezone" doc:"The window's time zone. Default: the config's timezone, or else UTC."`
}

// shortestWindow leaves the time for a look at the mirror and an install, before a reboot.
const shortestWindow = 30 * time.Minute

func (l *loader) checkUpdates(c *Config) {
	u := c.Updates
	if _, err := ParseWindow(u.Window); err != nil && u.Window != "" {
		l.fault("updates.window", quote(u.Window)+" "+err.Error(),
			`write it like "Sat 03:00-05:00", "Sat,Sun 23:00-01:00", "Mon-Fri 03:00-04:00", or "03:00-04:00" for daily`)
	}
	u.Timezone = cmp.Or(u.Timezone, c.Timezone, "UTC")
	// This computer may have no zones at all.
	if _, none := time.LoadLocation("Europe/Oslo"); none == nil {
		if _, err := time.LoadLocation(u.Timezone); err != nil || u.Timezone == "Local" {
			l.fault("updates.timezone", quote(u.Timezone)+" is not a known time zone", "write it like Europe/Oslo")
		}
	}
	if c.External != nil {
		l.fault("updates", "cannot go with external, as only our own servers let nodes take turns",
			"remove it, and run `prole-image update NODE`")
	}
}

// Window is a time of day on some days of the week. One that crosses midnight belongs to the day on which it opens.
type Window struct {
	days [7]bool
	// opens and closes count minutes from that day's midnight.
	opens, closes int
}

// ParseWindow reads Updates.Window. Its error completes a sentence about the text.
func ParseWindow(text string) (w Window, _ error) {
	text = strings.NewReplacer(" - ", "-", " – ", "-", "–", "-").Replace(strings.Join(strings.Fields(text), " "))
	at := strings.LastIndex(text, " ") + 1
	from, to, _ := strings.Cut(text[at:], "-")
	opens, opensErr := time.Parse("15:04", from)
	closes, closesErr := time.Parse("15:04", strings.Replace(to, "24:00", "00:00", 1))
	if opensErr != nil || closesErr != nil {
		return w, errors.New("does not end in two times of day")
	}
	lasts := (closes.Sub(opens) + 24*time.Hour) % (24 * time.Hour)
	if lasts == 0 && to == "24:00" {
		lasts = 24 * time.Hour
	}
	if lasts < shortestWindow {
		return w, fmt.Errorf("is shorter than %.0f minutes", shortestWindow.Minutes())
	}
	w.opens = opens.Hour()*60 + opens.Minute()
	w.closes = w.opens + int(lasts.Minutes())

	for span := range strings.SplitSeq(cmp.Or(text[:at], "Sun-Sat"), ",") {
		names := strings.SplitN(span, "-", 2)
		first, last := weekday(names[0]), weekday(names[len(names)-1])
		if first < 0 || last < 0 {
			return w, fmt.Errorf("has %s for a day of the week", quote(strings.TrimSpace(span)))
		}
		for i := range (last-first+7)%7 + 1 {
			w.days[(first+i)%7] = true
		}
	}
	return w, nil
}

// weekday is -1 for what names none.
func weekday(name string) int {
	name = strings.TrimSpace(name)
	return slices.IndexFunc([]time.Weekday{0, 1, 2, 3, 4, 5, 6}, func(day time.Weekday) bool {
		return strings.EqualFold(name, day.String()) || strings.EqualFold(name, day.String()[:3])
	})
}

// Open returns the date, such as 2027-01-02, of the window that now is in, or "". It goes by the clock on the wall.
func (w Window) Open(now time.Time) string {
	for daysAgo := range 2 {
		day := time.Date(now.Year(), now.Month(), now.Day()-daysAgo, 0, 0, 0, 0, time.UTC)
		minute := (24*daysAgo+now.Hour())*60 + now.Minute()
		if w.days[day.Weekday()] && w.opens <= minute && minute < w.closes {
			return day.Format(time.DateOnly)
		}
	}
	return ""
}
